apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: expertd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: expertd}
  ingress:
    - from:
        - podSelector:
            matchLabels: {expertd-client: "true"}
      ports: [{port: grpc}]
    - from:
        - namespaceSelector: {}
      ports: [{port: metrics}]
