# The coordinators' metrics count the requests for a model that has no worker, so the first of them starts one.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: kvrelay-decode
spec:
  scaleTargetRef: {kind: StatefulSet, name: kvrelay-decode}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
    # Each coordinator counts its own choices. The threshold is those for one worker: keep it below its --slots.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(kvrelay_model_queued{model="chat"}) + sum(kvrelay_model_running{model="chat"})
        threshold: "3"
    # Long prompts fill the pools before the slots. Every coordinator sees the same share.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(kvrelay_model_pool_usage_ratio{model="chat"} * kvrelay_model_workers{model="chat"})
        threshold: "0.8"
    # Short requests fall between two scrapes. This keeps one worker for them, and never asks for a second.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(increase(kvrelay_requests_total{model="chat"}[5m])) > bool 0
        threshold: "1"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: kvrelay-prefill
spec:
  scaleTargetRef: {kind: StatefulSet, name: kvrelay-prefill}
  minReplicaCount: 0
  maxReplicaCount: 2
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
    # A decode worker can answer alone, so a prefill worker starts only under load.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(kvrelay_model_queued{model="chat"}) + sum(kvrelay_model_running{model="chat"})
        activationThreshold: "6"
        threshold: "12"
