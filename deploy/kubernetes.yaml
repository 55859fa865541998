# kubectl create configmap draftgate-policy --from-file=deploy/policy.toml
# kubectl create secret generic draftgate --from-literal=api-key=...
# Once a changed policy has reached the pod: kubectl exec deploy/draftgate -- draftgate reload 1
apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftgate
spec:
  replicas: 1
  selector:
    matchLabels: {app: draftgate}
  template:
    metadata:
      labels: {app: draftgate}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # The pause below, --drain-seconds, and time to unload.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: draftgate
          image: draftgate:latest
          imagePullPolicy: IfNotPresent
          args:
            - --draft=Qwen/Qwen3-0.6B
            - --target=Qwen/Qwen3-8B
            - --policy=/etc/draftgate/policy.toml
            - --drain-seconds=60
          env:
            - name: HF_HOME
              value: /models
            - name: DRAFTGATE_CACHE
              value: /models/draftgate
            - name: DRAFTGATE_API_KEY
              valueFrom:
                secretKeyRef: {name: draftgate, key: api-key}
          ports:
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 9000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          # /health asks the engine, and waits up to five seconds for it.
          startupProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: 1
          # Two minutes, in which `serve` can start a Triton that has died again by itself.
          livenessProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 12
          lifecycle:
            preStop:
              # So that the Service has stopped sending requests before the ports close.
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
            - {name: policy, mountPath: /etc/draftgate, readOnly: true}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: models
          emptyDir: {}
        - name: policy
          configMap: {name: draftgate-policy}
---
apiVersion: v1
kind: Service
metadata:
  name: draftgate
spec:
  selector: {app: draftgate}
  ports:
    - {name: openai, port: 80, targetPort: openai}
---
# Other pods need only these two ports. Add 8000 or 8001 for Triton's clients; the key guards both.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftgate
spec:
  podSelector:
    matchLabels: {app: draftgate}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: openai}, {port: metrics}]
