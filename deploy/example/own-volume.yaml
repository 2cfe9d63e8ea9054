# Gives the release's empty volume to the download's user, where Kubernetes does not apply fsGroup.
# It runs as root, so its namespace must allow the baseline Pod Security Standard meanwhile.
apiVersion: batch/v1
kind: Job
metadata:
  name: own-volume
  namespace: expertd
spec:
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: chown
          image: REGISTRY/expertd:TAG
          command: [chown, "65532:65532", /model]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: expertd-model-v1}
