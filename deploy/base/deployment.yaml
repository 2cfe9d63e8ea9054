apiVersion: apps/v1
kind: Deployment
metadata:
  name: expertd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: expertd}
  strategy:
    # A surge pod would wait for ever if the old one holds the last GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3600
  # Callers must find a new pod before the next old one goes, and cluster DNS caches for up to 30 s.
  minReadySeconds: 45
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd}
    spec:
      automountServiceAccountToken: false
      # A drain takes 25 s at most. Callers watch health, so there is no need for a preStop pause.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: expertd
          image: expertd
          args:
            - --model=/model
            - --device=cuda
            - --listen=0.0.0.0:50051
            - --health_listen=0.0.0.0:50052
            - --metrics_listen=0.0.0.0:9464
            - --tls_cert=/tls/tls.crt
            - --tls_key=/tls/tls.key
            - --tls_ca=/tls/ca.crt
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The kubelet has no client certificate, so it probes the plaintext health port.
          # "liveness" holds from before the load, so no probe limits how long a load may take.
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 5
          # A CPU limit would throttle the threads that poll, and stall calls.
          resources:
            requests: {cpu: "8", memory: 6Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: model, mountPath: /model, readOnly: true}
            # With a subPath, a renewed certificate would never arrive.
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: expertd-model, readOnly: true}
        - name: tls
          secret: {secretName: expertd-tls}
