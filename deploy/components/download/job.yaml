apiVersion: batch/v1
kind: Job
metadata:
  name: expertd-download
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd-download}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532 # Most ReadWriteMany volumes ignore it: see docs/deploying.md.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: download
          image: expertd-download
          args: [$(MODEL), $(REVISION), /model]
          envFrom:
            - configMapRef: {name: expertd-download}
          env:
            - {name: HF_HOME, value: /tmp/huggingface}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: model, mountPath: /model}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: expertd-model}
        - name: tmp
          emptyDir: {}
