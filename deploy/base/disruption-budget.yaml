apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: expertd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: expertd}
  # With minAvailable, a single replica would block its node's drain for ever.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
