{{- if .Values.kserve.enabled }}
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata: {{- include "opserve.metadata" . | nindent 2 }}
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2]
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  containers:
    - name: kserve-container
      {{- include "opserve.container" . | nindent 6 }}
      args:
        - serve
        - /mnt/models
        - --port=8080
        - --store=/tmp/store
        - --drain-seconds={{ .Values.drainSeconds }}
        - --log-format=json
        {{- if include "opserve.hasGpus" . }}
        - --devices=gpu
        {{- end }}
      ports:
        - {containerPort: 8080, protocol: TCP}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 60
        timeoutSeconds: 5
        failureThreshold: 6
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}
{{- end }}
