{{/* Always holds "opserve": the alerts find the scrape job by it. */}}
{{- define "opserve.name" -}}
{{- if contains "opserve" .Release.Name }}{{ .Release.Name }}{{ else }}{{ printf "%s-opserve" (trunc 45 .Release.Name | trimSuffix "-") }}{{ end }}
{{- end }}

{{- define "opserve.selector" -}}
app.kubernetes.io/name: opserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Ends with the labels, so that a caller can add to them. */}}
{{- define "opserve.metadata" -}}
name: {{ include "opserve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "opserve.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "opserve.keys" -}}
{{ .Values.keys.existingSecret | default (include "opserve.name" .) }}
{{- end }}

{{/* Not empty when pods on several nodes can use the store at once. */}}
{{- define "opserve.storeIsShared" -}}
{{ if or .Values.store.s3.url (eq .Values.store.volume.accessMode "ReadWriteMany") }}true{{ end }}
{{- end }}

{{/* What the Deployment's container and KServe's have in common. */}}
{{- define "opserve.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resourceName .Values.gpu.count)) }}
{{- end }}
resources: {{- toYaml $resources | nindent 2 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Not empty when a pod has GPUs, by gpu.count or by its resources. */}}
{{- define "opserve.hasGpus" -}}
{{- $limits := get (.Values.resources | default dict) "limits" | default dict }}
{{- if or (int .Values.gpu.count) (int (get $limits .Values.gpu.resourceName)) }}true{{ end }}
{{- end }}

{{/* What `env` gives to a variable. Takes the values and the variable's name. */}}
{{- define "opserve.variable" -}}
{{- range (first .).env }}{{ if eq .name (last $) }}{{ .value | default "set" }}{{ end }}{{ end }}
{{- end }}

{{/* The server's longest wait after SIGTERM: the drain, the longest run, and 20 s to end its processes. */}}
{{- define "opserve.graceSeconds" -}}
{{- $argument := regexFindAll "--run-timeout[= ]+[^ ]+" (join " " .Values.args) -1 | last | default "" }}
{{- $variable := include "opserve.variable" (list .Values "OPSERVE_RUN_TIMEOUT") }}
{{- $run := regexReplaceAll "^--run-timeout[= ]+" $argument "" | default $variable | float64 | default 60 }}
{{- add .Values.drainSeconds (ceil $run | int) 20 }}
{{- end }}
