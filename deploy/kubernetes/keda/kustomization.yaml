# The cluster of ../gpu, whose workers KEDA scales from zero. It needs KEDA and Prometheus: see docs/on-demand.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../gpu
  - scaling.yaml

patches:
  # Otherwise each `kubectl apply` would overrule KEDA.
  - target: {kind: StatefulSet}
    patch: |
      - {op: remove, path: /spec/replicas}
  # The wait covers a scrape, KEDA's poll, a new node, the image and the model's load.
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --expect-models=chat}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --worker-wait=900}

configMapGenerator:
  - name: kvrelay-workers
    behavior: merge
    literals:
      - KVRELAY_ALIAS=chat
