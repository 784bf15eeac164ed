# After internvl2.5-78b.yaml: the same eight ranks on two nodes of four GPUs, over InfiniBand.
decoder:
  nodes: 2
  infiniband: true
  resources:
    requests: {cpu: 12, memory: 64Gi}
    limits: {rdma/rdma_shared_device_a: 1}  # as your RDMA device plugin names it
