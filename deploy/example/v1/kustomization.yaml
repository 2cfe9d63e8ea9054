# A release: one checkpoint, its volume and its servers, behind the Service expertd-v1.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: expertd
nameSuffix: -v1
labels:
  - pairs: {app.kubernetes.io/instance: v1}
    includeSelectors: true
resources:
  - ../../base
components:
  - ../../components/download
configMapGenerator:
  - name: expertd-download
    literals:
      - MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      - REVISION=0da7a48b0276d500ce5922fd2b33944091fc6c09
images:
  - {name: expertd, newName: REGISTRY/expertd, newTag: TAG}
  - {name: expertd-download, newName: REGISTRY/expertd-download, newTag: TAG}
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: add, path: /spec/storageClassName, value: shared-files}
      - {op: replace, path: /spec/resources/requests/storage, value: 10Gi}
