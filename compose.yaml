# A coordinator, a prefill worker and a decode worker: docker compose up --build
# The servers take no credentials, so the ports are published on loopback only.
name: kvrelay

x-server: &server
  build: .
  init: true
  restart: unless-stopped

x-worker: &worker
  <<: *server
  environment:
    # Both workers share this host: keep the sum within its cores.
    KVRELAY_THREADS: ${KVRELAY_THREADS:-1}
  volumes:
    - models:/home/kvrelay/.cache

services:
  coordinator:
    <<: *server
    command: coordinator --grpc 0.0.0.0:50051 --http 0.0.0.0:8080 --workers prefill:50061,decode:50061
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8080:8080
  prefill:
    <<: *worker
    command: worker --role prefill --id prefill --listen 0.0.0.0:50061 --model ${KVRELAY_MODEL:-hf:HuggingFaceTB/SmolLM2-135M-Instruct}
  decode:
    <<: *worker
    command: worker --role decode --id decode --listen 0.0.0.0:50061 --model ${KVRELAY_MODEL:-hf:HuggingFaceTB/SmolLM2-135M-Instruct}

volumes:
  models:
