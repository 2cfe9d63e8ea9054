# vLLM and its own expertd in one pod, with a GPU each. Tensors go through shared memory, so there is
# no TLS, and the gRPC port stays on loopback.
apiVersion: v1
kind: Pod
metadata:
  name: vllm-with-experts
  namespace: expertd
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    # Only the socket's owner can connect.
    runAsUser: 65532
    seccompProfile: {type: RuntimeDefault}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  initContainers:
    # A sidecar: vLLM starts once it is ready, and stops before it.
    - name: expertd
      image: REGISTRY/expertd:TAG
      restartPolicy: Always
      args:
        - --model=/model
        - --device=cuda
        - --local_listen=/sockets/expertd
        - --health_listen=0.0.0.0:50052
      startupProbe:
        grpc: {port: 50052}
        periodSeconds: 5
        failureThreshold: 720
      livenessProbe:
        grpc: {port: 50052, service: liveness}
        timeoutSeconds: 5
      resources:
        requests: {cpu: "8", memory: 6Gi}
        limits: {memory: 6Gi, nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: model, mountPath: /model, readOnly: true}
        - {name: sockets, mountPath: /sockets}
  containers:
    - name: vllm
      image: REGISTRY/expertd-vllm:TAG
      args:
        - serve
        - /model
        - --host=0.0.0.0
        - --port=8000
        - '--additional-config={"expertd": {"target": "unix:/sockets/expertd"}}'
      env:
        - {name: VLLM_HOST_IP, value: 127.0.0.1}
        - {name: VLLM_NO_USAGE_STATS, value: "1"}
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef: {name: vllm, key: api-key}
      readinessProbe:
        httpGet: {path: /health, port: 8000}
        timeoutSeconds: 5
      resources:
        requests: {cpu: "8", memory: 16Gi}
        limits: {memory: 16Gi, nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: model, mountPath: /model, readOnly: true}
        - {name: sockets, mountPath: /sockets}
        - {name: scratch, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: model
      persistentVolumeClaim: {claimName: expertd-model-v1, readOnly: true}
    - name: sockets
      emptyDir: {}
    - name: scratch
      emptyDir: {}
    - name: shm
      emptyDir: {medium: Memory}
