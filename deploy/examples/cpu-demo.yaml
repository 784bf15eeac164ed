# A small model on any cluster, such as kind or minikube, with 3 cores and 6 GiB to spare.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
servedModelName: demo

gateway:
  replicas: 1
  flags: {max-dynamic-patch: 4}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
encoder:
  device: cpu
  resources:
    requests: {cpu: 1, memory: 2Gi}
decoder:
  device: cpu
  sharedMemory: 256Mi
  resources:
    requests: {cpu: 1, memory: 3Gi}
