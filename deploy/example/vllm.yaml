# OpenAI-compatible endpoints, behind the Service vllm, whose routed experts are the release v1's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-v1
  namespace: expertd
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm, app.kubernetes.io/instance: v1}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm, app.kubernetes.io/instance: v1, expertd-client: "true"}
    spec:
      automountServiceAccountToken: false
      # The Service would set VLLM_PORT, which vLLM takes for a setting of its own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: REGISTRY/expertd-vllm:TAG
          args:
            - serve
            - /model
            - --served-model-name=v1
            - --host=0.0.0.0
            - --port=8000
            - >-
              --additional-config={"expertd": {"target": "expertd-v1:50051",
              "tls_server_name": "expertd", "tls_cert": "/tls/tls.crt", "tls_key": "/tls/tls.key",
              "tls_ca": "/tls/ca.crt"}}
          env:
            - {name: VLLM_HOST_IP, value: 127.0.0.1}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # The first start reads the whole checkpoint to hash it, and compiles the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: model, mountPath: /model, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: expertd-model-v1, readOnly: true}
        - name: tls
          secret: {secretName: expertd-client-tls}
        - name: scratch
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
  namespace: expertd
spec:
  selector: {app.kubernetes.io/name: vllm, app.kubernetes.io/instance: v1}
  ports:
    - {name: http, port: 8000}
