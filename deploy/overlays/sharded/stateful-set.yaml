apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: expertd
spec:
  replicas: 2 # Keep equal to SHARDS.
  serviceName: expertd
  podManagementPolicy: Parallel
  template:
    spec:
      containers:
        - name: expertd
          env:
            - {name: SHARDS, value: "2"}
            - name: SHARD
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
