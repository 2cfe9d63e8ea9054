# The health port needs no rule: a policy never blocks a pod's own node.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: expertd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: expertd}
  policyTypes: [Ingress, Egress] # The server opens no connections.
  ingress:
    - from:
        - podSelector:
            # To matchLabels, kustomize would add a release's own labels, and shut its callers out.
            matchExpressions:
              - {key: expertd-client, operator: In, values: ["true"]}
      ports: [{port: grpc}]
    - from:
        - namespaceSelector: {}
      ports: [{port: metrics}]
