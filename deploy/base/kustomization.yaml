# Replicas of a whole model, one GPU each. It needs the claim expertd-model and the secret
# expertd-tls, which components/download and components/cert-manager can provide.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - disruption-budget.yaml
  - network-policy.yaml
  - service.yaml
