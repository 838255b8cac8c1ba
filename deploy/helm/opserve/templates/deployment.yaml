{{- $shared := include "opserve.storeIsShared" . }}
{{- $gpus := include "opserve.hasGpus" . }}
{{- $s3 := .Values.store.s3 }}
{{- if and (not $shared) (or .Values.autoscaling.enabled (gt (int .Values.replicas) 1)) }}
{{- fail "Replicas need a shared store: set store.s3.url, or store.volume.accessMode=ReadWriteMany" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "opserve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds (include "opserve.graceSeconds" .) }}
  strategy:
    type: RollingUpdate
    {{- if and $shared $gpus (not .Values.gpu.spare) }}
    # A new pod may have to wait for the GPUs of an old one.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 1}
    {{- else if $shared }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- else }}
    # The old pod must let go of the volume first.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "opserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "opserve.selector" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "opserve.graceSeconds" . }}
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      {{- range $field, $value := pick .Values "serviceAccountName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "opserve.selector" . | nindent 14 }}
      containers:
        - name: opserve
          {{- include "opserve.container" . | nindent 10 }}
          args:
            - serve
            - --store={{ $s3.url | default "/data" }}
            - --drain-seconds={{ .Values.drainSeconds }}
            - --log-format=json
            {{- if and $gpus (not (include "opserve.variable" (list .Values "OPSERVE_DEVICES"))) }}
            - --devices=gpu
            {{- end }}
            {{- if .Values.grpc.enabled }}
            - --grpc-port=8001
            {{- end }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: OPSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "opserve.keys" . }}, key: api-key}
            - name: OPSERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "opserve.keys" . }}, key: admin-key}
            {{- if $s3.url }}
            - {name: AWS_REGION, value: {{ quote $s3.region }}}
            {{- with $s3.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            - {name: AWS_ALLOW_HTTP, value: {{ hasPrefix "http://" . | quote }}}
            {{- end }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $s3.existingSecret }}
          envFrom:
            - secretRef: {name: {{ . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if .Values.grpc.enabled }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          # Not `ready`: a restart mends neither a model that fails to load nor a store that is down.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ max 1 (div .Values.startupSeconds 2) }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if not $s3.url }}
            - {name: store, mountPath: /data}
            {{- end }}
      volumes:
        - name: tmp
          # A full volume fails the one upload. Passing an emptyDir's sizeLimit would evict the pod.
          {{- if .Values.tmpOnNode }}
          emptyDir: {}
          {{- else }}
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                {{- with .Values.tmpStorageClass }}
                storageClassName: {{ . }}
                {{- end }}
                resources:
                  requests: {storage: {{ .Values.tmpSize }}}
          {{- end }}
        {{- if not $s3.url }}
        - name: store
          persistentVolumeClaim:
            claimName: {{ .Values.store.volume.existingClaim | default (include "opserve.name" .) }}
        {{- end }}
