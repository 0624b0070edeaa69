apiVersion: v1
kind: Service
metadata:
  name: kvrelay
spec:
  selector: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: https, port: 8080, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-coordinator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: coordinator}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-coordinator
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: coordinator}
    spec:
      automountServiceAccountToken: false
      # Their variables would start with KVRELAY_, as those of flags do.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: coordinator}
      containers:
        - name: coordinator
          image: kvrelay
          args:
            - coordinator
            - --grpc=0.0.0.0:50051
            - --http=0.0.0.0:8080
            - --workers=kvrelay-prefill:50061,kvrelay-decode:50061
            - --api-key-file=/etc/kvrelay/api/api.key
            - --shutdown-grace=60
          envFrom:
            - configMapRef: {name: kvrelay-nodes}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8080}
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            timeoutSeconds: 5
          # Not /ready: with no worker ready, clients should get a 503 that says why, and not a refused connection.
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Time for the Service to stop sending it new connections.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: node, mountPath: /etc/kvrelay/node, readOnly: true}
            - {name: api, mountPath: /etc/kvrelay/api, readOnly: true}
      volumes:
        - name: node
          secret: {secretName: kvrelay-node, defaultMode: 0440}
        - name: api
          secret: {secretName: kvrelay-api, defaultMode: 0440}
