{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "opserve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "opserve.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: {{ include "opserve.keys" . }}, key: api-key}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "opserve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "opserve.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{- range $path, $content := .Files.Glob "dashboards/*.json" }}
  opserve-{{ base $path }}: {{ toString $content | toJson }}
  {{- end }}
{{- end }}
