# Every expression is one query compared with one number: the tests run the query alone against a live server.
groups:
  - name: opserve
    rules:
      - alert: OpserveDown
        expr: (sum(up{job=~".*opserve.*"}) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No opserve server can be scraped.

      - alert: OpserveReplicaDown
        expr: up{job=~".*opserve.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: OpserveFailingRequests
        expr: >-
          sum by (model) (rate(opserve_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(opserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} end in a 5xx status."

      - alert: OpserveQueueFilling
        expr: avg_over_time(opserve_queue_fill_ratio[2m]) > 0.8
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.device }} on {{ $labels.instance }} is nearly full; a full one answers 503."

      - alert: OpserveLongQueueWait
        expr: histogram_quantile(0.99, sum by (model, le) (rate(opserve_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred requests to {{ $labels.model }} waits over a second for a device."

      - alert: OpserveWorkerRestarting
        expr: increase(opserve_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.device }} on {{ $labels.instance }} keeps restarting; its log names the model."

      - alert: OpserveDeviceDown
        expr: opserve_device_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} takes no work."

      - alert: OpserveModelNotReady
        expr: opserve_model_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} {{ $labels.version }} is not served by {{ $labels.instance }}; GET /v2/models says why."

      - alert: OpserveStoreDown
        expr: opserve_store_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store: it serves on, but uploads fail."

      - alert: OpserveBuildErrorNearTolerance
        expr: opserve_build_error_ratio / opserve_build_tolerance_ratio > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The tuned build of {{ $labels.model }} on {{ $labels.instance }} is close to its tolerance, and may be withdrawn."

      - alert: OpserveBuildWithdrawn
        expr: opserve_build_reverted == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} went back to its slower original build; its tuning route says why."
