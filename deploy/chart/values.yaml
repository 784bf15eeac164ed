# A change under `model` starts a new revision beside the old one.
model:
  name: ""  # a hub name, or a folder under /models
  revision: ""  # a commit of the hub; without one, pods that start later may get other weights
  lora: ""  # an adapter's folder under /models
  loadFormat: auto

servedModelName: ""  # what clients ask for; by default, model.name

image:
  repository: tilewire  # with the tags VERSION-gateway, VERSION-cpu and VERSION-cuda
  version: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []
  kubectl: registry.k8s.io/kubectl:v1.34.3  # retires the old revision

# Mounted at /models. With neither a claim nor a size, each pod downloads its own copy.
modelCache:
  claim: ""  # of your own
  size: ""  # of one that the chart makes, and `helm uninstall` deletes
  storageClass: ""
  accessMode: ReadWriteMany  # ReadWriteOnce only if all pods are on one node

# Names of Secrets in the release's namespace.
secrets:
  hubToken: ""  # key: token
  apiKeys: ""  # key: keys, with one on each line
  tls: ""  # keys: tls.crt and tls.key, for both APIs
  tierTls: ""  # keys: tls.crt for the name tilewire, tls.key and ca.crt

timeouts:  # seconds
  start: 7200  # to download and load; 150 GB take 50 minutes at 50 MB/s
  step: 120
  drain: 120

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 50051
  annotations: {}

gateway:
  replicas: 2
  flags: {}  # of `tilewire gateway`, without their dashes
  env: []
  resources:
    requests: {cpu: 1, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  maxUnavailable: 1  # in a node drain
  maxSurge: 1  # in a rolling update; either may be a percentage
  autoscaling:
    maxReplicas: 8
    cpuPercent: 60

encoder:
  replicas: 1
  device: cuda
  gpuResource: nvidia.com/gpu
  flags: {}
  env: []
  resources:
    requests: {cpu: 4, memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  maxUnavailable: 1
  maxSurge: 1
  autoscaling:
    maxReplicas: 8
    backlogTiles: 32  # for each replica, as are all targets

decoder:
  replicas: 1
  tensorParallelSize: 1
  nodes: 1  # that one replica's ranks are spread over; more need the LeaderWorkerSet controller
  device: cuda
  gpuResource: nvidia.com/gpu
  sharedMemory: 8Gi  # /dev/shm, for NCCL
  infiniband: false  # grants IPC_LOCK, which needs a namespace at the privileged level
  flags: {}
  env: []
  resources:
    requests: {cpu: 4, memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  maxUnavailable: 1
  maxSurge: 1
  autoscaling:
    maxReplicas: 8
    backlogTokens: 8192
    kvUsage: 0.7

# Each tier then has between its `replicas` and its `maxReplicas`.
autoscaling:
  mode: none  # or keda, or hpa with a metrics adapter
  prometheus: ""  # its URL, for KEDA
  window: 1m  # that backlogs are averaged over
  scaleDownSeconds: 600  # of low load before a replica goes, as a new one is slow to come

# For the Prometheus Operator, and Grafana's sidecar.
monitoring:
  enabled: false
  labels: {}  # that your Prometheus selects ServiceMonitors and rules by
  interval: 10s
  slowFirstTokenSeconds: 10

networkPolicy:
  enabled: true
  clients: []  # peers that may call the gateway; by default, anybody
  scrapers:  # peers that may read metrics
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
