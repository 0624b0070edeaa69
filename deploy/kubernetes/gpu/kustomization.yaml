# The cluster of ../cpu, with the CUDA image and one NVIDIA GPU for each worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../cpu

patches:
  - target: {kind: StatefulSet}
    patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: any
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: kvrelay-cuda
                resources:
                  requests: {memory: 8Gi, nvidia.com/gpu: 1}
                  limits: {memory: 8Gi, nvidia.com/gpu: 1}

images:
  - {name: kvrelay-cuda, newName: registry.example.com/kvrelay, newTag: 0.1.0-cuda}

configMapGenerator:
  - name: kvrelay-workers
    behavior: merge
    literals:
      # A worker that finds no GPU then warns. Without this, a model too large for the GPU is split with the CPU.
      - KVRELAY_GPU_LAYERS=all
