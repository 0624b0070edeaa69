# A patch to both StatefulSets of workers.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  podManagementPolicy: Parallel
  template:
    spec:
      automountServiceAccountToken: false
      # Their variables would start with KVRELAY_, as those of flags do.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: kvrelay
          env:
            - name: KVRELAY_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            # llama.cpp's threads spin, so there must be no more of them than the pod has cores.
            - name: KVRELAY_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: kvrelay-hub, key: token, optional: true}
          envFrom:
            - configMapRef: {name: kvrelay-nodes}
            - configMapRef: {name: kvrelay-workers}
          ports:
            - {name: grpc, containerPort: 50061}
            - {name: metrics, containerPort: 9461}
          # /health answers while the model is downloaded and loaded, however long that takes.
          startupProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /ready}
            # Cluster DNS may hide a new pod from coordinators for 30 s, and until then no other worker should stop.
            initialDelaySeconds: 30
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Running answers get 30 s to finish before they move. If this fails, SIGTERM moves them at once.
            preStop:
              exec:
                command: [kvrelay, drain, "127.0.0.1:50061", --grace=30, --timeout=10]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            # --fit sizes the context by this limit. Without one it would count on the whole node's memory.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: node, mountPath: /etc/kvrelay/node, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: node
          secret: {secretName: kvrelay-node, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
