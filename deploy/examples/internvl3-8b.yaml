# Encoders on L40S cards and decoders on H100s, each scaled by KEDA.
model:
  name: OpenGVLab/InternVL3-8B
servedModelName: internvl
modelCache: {size: 100Gi}
secrets: {apiKeys: tilewire-api-keys}

encoder:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
decoder:
  replicas: 2
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]

monitoring: {enabled: true}
autoscaling:
  mode: keda
  prometheus: http://prometheus-operated.monitoring:9090
