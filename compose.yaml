# A coordinator, and as many prefill and decode workers as you scale to. It needs ./certs: see docs/deploy.md.
name: kvrelay

x-server: &server
  image: kvrelay
  # The image is built here, and must not be looked for in a registry.
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  KVRELAY_TLS_DIR: /run/secrets
  # Containers' addresses are not known beforehand, so all share one certificate.
  KVRELAY_TLS_NAME: kvrelay
  KVRELAY_CLUSTER_TOKEN_FILE: /run/secrets/cluster.token
  KVRELAY_METRICS_KEY_FILE: /run/secrets/metrics.key
  KVRELAY_LOG_FORMAT: ${KVRELAY_LOG_FORMAT:-text}

x-worker-environment: &worker-environment
  <<: *environment
  KVRELAY_MODEL: ${KVRELAY_MODEL:-hf:HuggingFaceTB/SmolLM2-135M-Instruct}
  KVRELAY_LISTEN: 0.0.0.0:50061
  KVRELAY_METRICS: 0.0.0.0:9461
  # The workers share this host: keep the sum within its cores.
  KVRELAY_THREADS: ${KVRELAY_THREADS:-1}
  # These are passed on only if they are set.
  KVRELAY_CTX:
  KVRELAY_SLOTS:
  KVRELAY_CACHE_RAM:
  HF_TOKEN:

x-worker: &worker
  <<: *server
  environment: *worker-environment
  secrets: [ca.crt, tls.crt, tls.key, cluster.token, metrics.key]
  volumes:
    - ${KVRELAY_MODELS:-models}:/models
  # Docker passes its proxy settings on to containers.
  healthcheck:
    test: [CMD, curl, -fsS, --noproxy, localhost, --cacert, /run/secrets/ca.crt, "https://localhost:9461/ready"]
    interval: 5s
    timeout: 5s
    # For the first download. It ends when a check passes.
    start_period: 1h

x-gpu-worker: &gpu-worker
  <<: *worker
  profiles: [gpu]
  image: kvrelay:cuda
  environment:
    <<: *worker-environment
    KVRELAY_GPU_LAYERS: ${KVRELAY_GPU_LAYERS:-all}

services:
  coordinator:
    <<: *server
    build: .
    command: coordinator --grpc 0.0.0.0:50051 --http 0.0.0.0:8080 --workers prefill:50061,decode:50061
    environment:
      <<: *environment
      KVRELAY_API_KEY_FILE: /run/secrets/api.key
      KVRELAY_SHUTDOWN_GRACE: 15
      KVRELAY_ROUTE:
    secrets: [ca.crt, tls.crt, tls.key, cluster.token, metrics.key, api.key]
    ports:
      - ${KVRELAY_PUBLISH:-127.0.0.1}:50051:50051
      - ${KVRELAY_PUBLISH:-127.0.0.1}:8080:8080
    healthcheck:
      test: [CMD, curl, -fsS, --noproxy, localhost, --cacert, /run/secrets/ca.crt, "https://localhost:8080/health"]
      interval: 5s
      timeout: 5s
      start_period: 30s

  prefill:
    <<: *worker
    command: worker --role prefill
  decode:
    <<: *worker
    command: worker --role decode

  # These answer to the names of the two above, and take their place.
  prefill-gpu:
    <<: *gpu-worker
    build: {context: ., args: {BACKEND: cuda}}
    command: worker --role prefill
    networks: {default: {aliases: [prefill]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${KVRELAY_PREFILL_GPU:-0}"], capabilities: [gpu]}]
  decode-gpu:
    <<: *gpu-worker
    command: worker --role decode
    networks: {default: {aliases: [decode]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${KVRELAY_DECODE_GPU:-0}"], capabilities: [gpu]}]

volumes:
  models:

secrets:
  ca.crt: {file: certs/ca.crt}
  tls.crt: {file: certs/kvrelay/tls.crt}
  tls.key: {file: certs/kvrelay/tls.key}
  cluster.token: {file: certs/cluster.token}
  metrics.key: {file: certs/metrics.key}
  api.key: {file: certs/api.key}
