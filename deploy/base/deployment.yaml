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
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: expertd
          image: expertd
          args:
            - --model=/model
            - --device=cuda
            - --listen=0.0.0.0:50051
            - --metrics_listen=0.0.0.0:9464
            - --allow_unauthenticated
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            grpc: {port: 50051}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: model, mountPath: /model, readOnly: true}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: expertd-model, readOnly: true}
