{{- if not .Values.keys.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "opserve.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "opserve.metadata" . | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
