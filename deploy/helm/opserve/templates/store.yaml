{{- if not (or .Values.store.s3.url .Values.store.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "opserve.metadata" . | nindent 2 }}
  annotations:
    # Uninstalling must not delete the uploaded models.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.store.volume.accessMode }}]
  {{- with .Values.store.volume.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.store.volume.size }}}
{{- end }}
