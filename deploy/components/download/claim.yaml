apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: expertd-model
spec:
  accessModes: [ReadWriteMany] # The Job and the servers may be on different nodes.
  resources:
    requests: {storage: 100Gi}
