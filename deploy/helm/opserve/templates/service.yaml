apiVersion: v1
kind: Service
metadata:
  {{- include "opserve.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- include "opserve.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- if .Values.grpc.enabled }}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
