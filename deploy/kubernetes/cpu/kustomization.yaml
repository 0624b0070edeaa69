# The whole cluster, on CPUs. It needs two secrets: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - coordinator.yaml
  - workers.yaml

patches:
  - path: every-worker.yaml
    target: {kind: StatefulSet}

images:
  - {name: kvrelay, newName: registry.example.com/kvrelay, newTag: 0.1.0}

# Any flag can be set here. A change restarts the pods in turn.
configMapGenerator:
  - name: kvrelay-nodes
    literals:
      - KVRELAY_TLS_DIR=/etc/kvrelay/node
      - KVRELAY_TLS_NAME=kvrelay
      - KVRELAY_CLUSTER_TOKEN_FILE=/etc/kvrelay/node/cluster.token
      - KVRELAY_METRICS_KEY_FILE=/etc/kvrelay/node/metrics.key
      - KVRELAY_LOG_FORMAT=json
  - name: kvrelay-workers
    literals:
      - KVRELAY_MODEL=hf:HuggingFaceTB/SmolLM2-135M-Instruct
      - KVRELAY_CACHE_RAM=2G
