# One machine: docker compose -f deploy/compose.yaml --profile cpu|gpu up
# `serve` runs the tiers, since it can put an encoder and a decoder on one GPU.
name: tilewire

x-serve: &serve
  command:
    - serve
    - ${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
    - --host=0.0.0.0
    - --metrics-port=9090  # for the health check, as it needs no key and no TLS; not published
  env_file: [{path: tilewire.env, required: false}]  # for HF_TOKEN and TILEWIRE_ variables
  ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
  volumes: [models:/models]
  shm_size: 8gb
  init: true
  restart: unless-stopped
  stop_grace_period: 135s
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import http.client
        probe = http.client.HTTPConnection("127.0.0.1", 9090)
        probe.request("GET", "/health")
        raise SystemExit(probe.getresponse().status != 200)
    start_period: 2h

services:
  cpu:
    <<: *serve
    profiles: [cpu]
    image: tilewire:0.1.0-cpu
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}

  gpu:
    <<: *serve
    profiles: [gpu]
    image: tilewire:0.1.0-cuda
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  models:
