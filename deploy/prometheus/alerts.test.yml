# promtool test rules deploy/prometheus/alerts.test.yml
# Each alert is quiet at first, then fires for the unhealthy series alone. Samples are a minute apart.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="opserve", instance="a"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: OpserveDown, eval_time: 2m, exp_alerts: []}
      - alertname: OpserveDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No opserve server can be scraped."

  - interval: 1m
    input_series:
      - {series: 'up{job="opserve", instance="a"}', values: 1 1 0x10}
      - {series: 'up{job="opserve", instance="b"}', values: 1x12}
      - {series: 'up{job="other", instance="c"}', values: 0x12}
    alert_rule_test:
      - {alertname: OpserveReplicaDown, eval_time: 6m, exp_alerts: []}
      - alertname: OpserveReplicaDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: opserve, instance: a}
            exp_annotations:
              summary: "a cannot be scraped."

  - interval: 1m
    input_series:
      - {series: 'opserve_requests_total{model="bad", status="200"}', values: 0+90x12}
      - {series: 'opserve_requests_total{model="bad", status="503"}', values: 0+10x12}
      - {series: 'opserve_requests_total{model="misused", status="200"}', values: 0+10x12}
      - {series: 'opserve_requests_total{model="misused", status="400"}', values: 0+90x12}
    alert_rule_test:
      - {alertname: OpserveFailingRequests, eval_time: 4m, exp_alerts: []}
      - alertname: OpserveFailingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations:
              summary: "10% of requests to bad end in a 5xx status."

  - interval: 1m
    input_series:
      - {series: 'opserve_queue_fill_ratio{instance="a", device="cpu:0"}', values: 0.9x6}
      - {series: 'opserve_queue_fill_ratio{instance="a", device="cpu:1"}', values: 0 1 0 1 0 1}
    alert_rule_test:
      - {alertname: OpserveQueueFilling, eval_time: 2m, exp_alerts: []}
      - alertname: OpserveQueueFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "cpu:0"}
            exp_annotations:
              summary: "The queue of cpu:0 on a is nearly full; a full one answers 503."

  - interval: 1m
    input_series:
      - {series: 'opserve_queue_duration_seconds_bucket{model="slow", le="1"}', values: 0+90x15}
      - {series: 'opserve_queue_duration_seconds_bucket{model="slow", le="5"}', values: 0+100x15}
      - {series: 'opserve_queue_duration_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x15}
      - {series: 'opserve_queue_duration_seconds_bucket{model="quick", le="1"}', values: 0+100x15}
      - {series: 'opserve_queue_duration_seconds_bucket{model="quick", le="5"}', values: 0+100x15}
      - {series: 'opserve_queue_duration_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - {alertname: OpserveLongQueueWait, eval_time: 9m, exp_alerts: []}
      - alertname: OpserveLongQueueWait
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations:
              summary: "One in a hundred requests to slow waits over a second for a device."

  - interval: 1m
    input_series:
      - {series: 'opserve_worker_restarts_total{instance="a", device="cpu:0"}', values: 0x10 1 2 3 3}
      - {series: 'opserve_worker_restarts_total{instance="a", device="cpu:1"}', values: 0x10 1x3}
    alert_rule_test:
      - {alertname: OpserveWorkerRestarting, eval_time: 12m, exp_alerts: []}
      - alertname: OpserveWorkerRestarting
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "cpu:0"}
            exp_annotations:
              summary: "The worker of cpu:0 on a keeps restarting; its log names the model."

  - interval: 1m
    input_series:
      - {series: 'opserve_device_up{instance="a", device="cuda:0"}', values: 1 0x5}
      - {series: 'opserve_device_up{instance="a", device="cuda:1"}', values: 1 1 1 1 0}
    alert_rule_test:
      - {alertname: OpserveDeviceDown, eval_time: 2m, exp_alerts: []}
      - alertname: OpserveDeviceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, device: "cuda:0"}
            exp_annotations:
              summary: "cuda:0 on a takes no work."

  - interval: 1m
    input_series:
      - {series: 'opserve_model_ready{instance="a", model="m", version="2"}', values: 0x12}
      - {series: 'opserve_model_ready{instance="a", model="m", version="1"}', values: 0 1x12}
    alert_rule_test:
      - {alertname: OpserveModelNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: OpserveModelNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "2"}
            exp_annotations:
              summary: "m 2 is not served by a; GET /v2/models says why."

  - interval: 1m
    input_series:
      - {series: 'opserve_store_up{instance="a"}', values: 1 0x8}
      - {series: 'opserve_store_up{instance="b"}', values: 1x9}
    alert_rule_test:
      - {alertname: OpserveStoreDown, eval_time: 5m, exp_alerts: []}
      - alertname: OpserveStoreDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a cannot reach its store: it serves on, but uploads fail."

  - interval: 1m
    input_series:
      - {series: 'opserve_build_error_ratio{instance="a", model="m"}', values: 0.019x20}
      - {series: 'opserve_build_error_ratio{instance="a", model="n"}', values: 0.005x20}
      - {series: 'opserve_build_tolerance_ratio{instance="a", model="m"}', values: 0.02x20}
      - {series: 'opserve_build_tolerance_ratio{instance="a", model="n"}', values: 0.02x20}
      - {series: 'opserve_build_reverted{instance="a", model="o"}', values: 0 0 1x18}
    alert_rule_test:
      - {alertname: OpserveBuildErrorNearTolerance, eval_time: 14m, exp_alerts: []}
      - alertname: OpserveBuildErrorNearTolerance
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: "The tuned build of m on a is close to its tolerance, and may be withdrawn."
      - {alertname: OpserveBuildWithdrawn, eval_time: 1m, exp_alerts: []}
      - alertname: OpserveBuildWithdrawn
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: o}
            exp_annotations:
              summary: "o on a went back to its slower original build; its tuning route says why."
