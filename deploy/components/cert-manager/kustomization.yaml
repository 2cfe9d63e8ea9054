# A private authority, and from it the secrets expertd-tls and expertd-client-tls. One copy serves
# every release in a namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - authority.yaml
  - certificates.yaml
