# One server whose layers are split over two pods of eight GPUs. It answers at http://sluice:30000.
#
# Set the image to where you pushed the Dockerfile's, and then:
#
#   kubectl create secret generic sluice --from-literal=cluster-key="$(openssl rand -hex 32)"
#   kubectl apply -f multi-node.yaml
#
# There is no liveness probe, because Sluice restarts a worker that hangs, and exits when that does not help.
apiVersion: v1
kind: Service
metadata:
  name: sluice
spec:
  selector: {statefulset.kubernetes.io/pod-name: sluice-0} # only node 0 serves the API
  ports:
    - {name: http, port: 30000}
---
apiVersion: v1
kind: Service
metadata:
  name: sluice-nodes
spec:
  clusterIP: None
  selector: {app: sluice}
  ports:
    - {name: nodes, port: 20000}
  publishNotReadyAddresses: true # no pod is ready until all have found the first
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sluice
spec:
  serviceName: sluice-nodes
  replicas: 2 # SLUICE_NNODES must agree
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete} # nodes that differ refuse each other, so delete all the pods to update
  selector:
    matchLabels: {app: sluice}
  template:
    metadata:
      labels: {app: sluice}
    spec:
      terminationGracePeriodSeconds: 100
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: sluice
          image: sluice:0.1.0
          command: [sluice-node]
          args: [Qwen/Qwen3-235B-A22B, --tp=16, --ep=16, --host=0.0.0.0, --enable-metrics]
          env:
            - {name: SLUICE_NNODES, value: "2"}
            - {name: SLUICE_LEADER, value: sluice-0.sluice-nodes}
            - name: SLUICE_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: sluice, key: cluster-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: sluice, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 8}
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
          requests: {storage: 600Gi}
