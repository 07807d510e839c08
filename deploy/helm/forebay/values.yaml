# The folders and URL prefixes that jobs may read, such as s3://bucket/datasets. Required, unless `join` is set.
allow: []
# If given, the only ones where jobs may write caches and snapshots.
allowWrite: []
# A bucket or shared folder for indexes. Without one, a new dispatcher pod has shards scanned again.
index: ""

# Teams by name, each with a token of its own. The dispatcher takes in changes without a restart.
#   vision:
#     allow: [s3://bucket/datasets/images]  # within `allow`
#     allowPython: [augment]                # optional; within the workers' own
#     share: 3                              # its weight when workers are short; 1 by default
#     maxWorkers: 40                        # optional; the most that it may ask for
teams: {}

# Makes this a release of workers alone, which join another release's dispatcher.
join:
  release: ""
  namespace: "" # this release's

image:
  repository: forebay
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

token:
  # A Secret with the key `token`. Without one, the chart makes a token and keeps it over upgrades.
  existingSecret: ""
  # A Secret with a key for each team. Without one, the chart makes and keeps those tokens too.
  teamsSecret: ""
tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. Without one, no TLS.
  existingSecret: ""
  # Also require a certificate from every client, signed by ca.crt.
  clientCertificates: false

# The cloud identity of the dispatcher, which lists the data, and of the workers, which read it.
serviceAccount:
  create: true
  name: "" # the release's
  annotations: {}
# Take credentials from the cloud's metadata address, as GKE Workload Identity and EKS Pod Identity need.
instanceCredentials: false

# For the dispatcher and the workers alike, in Kubernetes' own syntax. A variable in `env` replaces
# the chart's own of that name, except that OTEL_RESOURCE_ATTRIBUTES is added to the chart's.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
# Listen on IPv6, for clusters whose pods have no IPv4 address.
ipv6: false
# For Istio and the like: a headless Service for each pool, and gRPC ports declared as plain TCP.
serviceMesh: false
logFormat: json

dispatcher:
  resources:
    requests: { cpu: 500m, memory: 1Gi }
    limits: { memory: 4Gi }
  extraArgs: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Added to the settings of the same names above.
  env: []
  envFrom: []
  podLabels: {}
  podAnnotations: {}
  # One with no labelSelector counts this component's own pods.
  topologySpreadConstraints: []

worker:
  # Turn this pool off to have only `workerPools`, which still start from its settings.
  enabled: true
  # A worker has a thread for each CPU of its limit, or else of its request, and budgets 60% of its memory limit.
  resources:
    requests: { cpu: 4, memory: 8Gi }
    limits: { memory: 8Gi }
  # Where a worker unpacks compressed shards and row groups that do not fit its memory.
  spill:
    # The volume's size. A worker fills up to 90% of it.
    sizeGiB: 10
    # By default it is an emptyDir, which is requested as ephemeral-storage. With a class, each pod
    # gets a claim of its own instead, and podSecurityContext.fsGroup has to be set.
    storageClassName: ""
    # Or any other volume that the pod's user can write to, in Kubernetes' own syntax and with no name.
    volume: {}
  # How long a worker that is told to stop goes on serving its trainers.
  drainSeconds: 20
  # How many workers node maintenance may evict at once: a number or a percentage.
  maxUnavailable: 25%
  # The modules whose functions and data sets may run, and a whole image name with them and the wheel.
  allowPython: []
  image: ""
  extraArgs: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Added to the settings of the same names above.
  env: []
  envFrom: []
  podLabels: {}
  podAnnotations: {}
  # One with no labelSelector counts this component's own pods.
  topologySpreadConstraints: []

# More pools, by names of up to 15 characters. Each takes the keys of `worker`, and `autoscaling`.
# A key replaces the whole of the one in `worker`, but `spill` and `autoscaling` are merged key by key.
#   spot:
#     nodeSelector: { capacity: spot }
#     autoscaling: { maxWorkers: 64 }
workerPools: {}

autoscaling:
  # external  an HPA on forebay_desired_workers, through an adapter for external metrics
  # keda      KEDA, on the same number, from `prometheusUrl`
  # cpu       an HPA on CPU use alone, which needs only metrics-server
  # none      always `minWorkers`
  mode: cpu
  # 0 needs `keda` or `none`.
  minWorkers: 1
  maxWorkers: 16
  # The dispatcher's number is for all pools together. This pool supplies `sharePercent` of what is
  # left of it after the first `above` workers. `above` needs `keda`.
  sharePercent: 100
  above: 0
  # The target, in percent of the request. With `external` and `keda` it is the fallback that still
  # adds workers when the dispatcher's number is missing, and is in percent of the CPU limit if there
  # is one. 0 turns the fallback off.
  cpuUtilization: 85
  # Workers are kept for this long after the need for them, to outlast validation and checkpoints.
  scaleDownSeconds: 300
  prometheusUrl: ""
  # For a Prometheus that needs credentials: the `name` and `kind` of KEDA's TriggerAuthentication,
  # and more settings of its trigger, such as authModes or customHeaders.
  authenticationRef: {}
  triggerMetadata: {}

networkPolicy:
  enabled: true
  # Who may connect, as NetworkPolicy peers: trainers to gRPC, and monitoring to the HTTP port.
  trainers:
    - podSelector: {}
  monitoring:
    - namespaceSelector: {}
  # The other releases of the same service, each as { release, namespace }. `join` is one already.
  releases: []
  # Egress rules. With any, all else but DNS and the other servers is blocked. So list storage, the
  # collector, a mesh's control plane, and where credentials come from: STS or another token service,
  # and with `instanceCredentials` the cloud's metadata address.
  egress: []

monitoring:
  # A PodMonitor and a PrometheusRule for the Prometheus Operator, with the labels that it selects.
  prometheusOperator: false
  labels: {}
  # The names of alerts to leave out of the PrometheusRule.
  disabledAlerts: []
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: true
  # Where to send traces and metrics over OTLP/HTTP, such as http://collector.monitoring:4318.
  otlpEndpoint: ""

# A Job that reads like a trainer. Copy it to connect your own.
exampleJob:
  enabled: false
  image: "" # the Python image: `image`, with -python after its tag
  # TFRecord shards of Examples with a JPEG and an integer label.
  data: ""
  imageKey: image
  labelKey: label
  ranks: 2
  epochs: 3
  batchSize: 256
  stepSeconds: 0.1
  resources:
    requests: { cpu: 1, memory: 2Gi }
    limits: { memory: 2Gi }
