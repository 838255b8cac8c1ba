image:
  # No image is published: build the Dockerfile and push it to a registry of yours.
  repository: opserve
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one needs a store that all can reach: S3, or a ReadWriteMany volume.
replicas: 1

store:
  s3:
    # s3://bucket/prefix. When set, no volume is used.
    url: ""
    region: us-east-1
    # For servers other than AWS.
    endpoint: ""
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave empty to use the service account's role.
    existingSecret: ""
  volume:
    existingClaim: ""
    # Of the claim, whether made here or existing.
    accessMode: ReadWriteOnce
    size: 10Gi
    storageClass: ""

keys:
  # A Secret with api-key and admin-key. Default: made at install and kept over upgrades. That needs Helm to
  # reach the cluster, so set this when rendering with `helm template`.
  existingSecret: ""

grpc:
  enabled: false

# Further arguments of `opserve serve`, and further environment entries.
args: []
env: []

# The server sizes its threads and its memory budget by these limits.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {cpu: "2", memory: 4Gi}

gpu:
  # For each pod. Needs the image built with `--target cuda`. A pod whose GPU fails does not start.
  count: 0
  resourceName: nvidia.com/gpu
  # Whether the cluster has GPUs for one more pod. Then an upgrade starts each new pod before it stops an old one.
  spare: false

# /tmp holds uploads in progress and a private copy of each loaded model. Each pod gets a volume for it,
# which is deleted with the pod.
tmpSize: 10Gi
# Default: the cluster's default class.
tmpStorageClass: ""
# For a cluster that cannot make volumes: keep /tmp on the node's disk, with no limit.
tmpOnNode: false

# How long a new pod may take to load the store's models, before the upgrade counts as failed.
startupSeconds: 600
# After SIGTERM a pod reports not ready but serves for this long, until no proxy sends it anything.
drainSeconds: 10

service:
  type: ClusterIP
  # ClientIP keeps each caller, and so its sequences, on one pod.
  sessionAffinity: None
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  # Needs opserve_queue_depth in the custom metrics API, for example from prometheus-adapter.
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Waiting requests per pod.
  targetQueueDepth: 8

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards: false
  # What your Prometheus selects ServiceMonitors and rules by.
  labels: {}

kserve:
  # A ServingRuntime, so that an InferenceService can name this release as its runtime.
  enabled: false

serviceAccountName: ""
runtimeClassName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
