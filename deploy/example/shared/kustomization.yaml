# What outlives a release. Leave out a component whose operator the cluster lacks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: expertd
resources:
  - namespace.yaml
components:
  - ../../components/cert-manager
  - ../../components/monitoring
