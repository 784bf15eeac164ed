# Each decoder takes a node of eight GPUs. Plain HPAs scale the tiers, and every link has TLS.
model:
  name: OpenGVLab/InternVL2_5-78B
servedModelName: internvl
modelCache: {size: 400Gi}  # for two revisions
secrets:
  hubToken: hub-token
  apiKeys: tilewire-api-keys
  tls: tilewire-tls
  tierTls: tilewire-tier-tls

encoder:
  replicas: 2
  resources:
    requests: {cpu: 4, memory: 24Gi}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
decoder:
  tensorParallelSize: 8
  resources:
    requests: {cpu: 24, memory: 128Gi}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  autoscaling: {maxReplicas: 4}

monitoring: {enabled: true}
autoscaling: {mode: hpa}
