# Two prefill servers and two decode servers, of one GPU each. They answer at http://sluice:30000.
#
# Set the image to where you pushed the Dockerfile's, and then:
#
#   kubectl create secret generic sluice --from-literal=cluster-key="$(openssl rand -hex 32)"
#   kubectl apply -f disaggregated.yaml
#
# There is no liveness probe, because Sluice restarts a worker that hangs, and exits when that does not help.
apiVersion: v1
kind: Service
metadata:
  name: sluice
spec:
  selector: {app: sluice-decode}
  ports:
    - {name: http, port: 30000}
---
apiVersion: v1
kind: Service
metadata:
  name: sluice-prefill
spec:
  clusterIP: None
  selector: {app: sluice-prefill}
  ports:
    - {name: bootstrap, port: 8998}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sluice-prefill
spec:
  serviceName: sluice-prefill
  replicas: 2 # --prefill-servers must name each
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: sluice-prefill}
  template:
    metadata:
      labels: {app: sluice-prefill}
    spec:
      terminationGracePeriodSeconds: 100
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: sluice
          image: sluice:0.1.0
          command: [sluice, serve]
          args: [Qwen/Qwen3-8B, --host=0.0.0.0, --enable-metrics, --disaggregation-mode=prefill]
          env:
            - name: SLUICE_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: sluice, key: cluster-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: sluice, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /var/cache/sluice}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata: {name: models}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sluice-decode
spec:
  serviceName: sluice
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: sluice-decode}
  template:
    metadata:
      labels: {app: sluice-decode}
    spec:
      terminationGracePeriodSeconds: 100
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: sluice
          image: sluice:0.1.0
          command: [sluice, serve]
          args:
            - Qwen/Qwen3-8B
            - --host=0.0.0.0
            - --enable-metrics
            - --disaggregation-mode=decode
            - --prefill-servers
            - sluice-prefill-0.sluice-prefill:8998
            - sluice-prefill-1.sluice-prefill:8998
          env:
            - name: SLUICE_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: sluice, key: cluster-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: sluice, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /var/cache/sluice}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata: {name: models}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
