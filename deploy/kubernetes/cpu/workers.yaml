# What differs between the roles. every-worker.yaml has the rest of both StatefulSets.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-workers
spec:
  # One budget for both roles, since a worker of either can answer alone.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-prefill
spec:
  clusterIP: None
  # A coordinator hears from each worker whether it is ready, sooner than DNS could say.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 50061}
    - {name: metrics, port: 9461}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvrelay-prefill
spec:
  replicas: 1
  serviceName: kvrelay-prefill
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: worker
          args: [worker, --role=prefill, "--listen=0.0.0.0:50061", "--metrics=0.0.0.0:9461"]
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-decode
spec:
  clusterIP: None
  # A coordinator hears from each worker whether it is ready, sooner than DNS could say.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
  ports:
    - {name: grpc, port: 50061}
    - {name: metrics, port: 9461}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvrelay-decode
spec:
  replicas: 2
  serviceName: kvrelay-decode
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: worker
          args: [worker, --role=decode, "--listen=0.0.0.0:50061", "--metrics=0.0.0.0:9461"]
