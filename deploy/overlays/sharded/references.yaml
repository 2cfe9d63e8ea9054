# kustomize follows references by a resource's first kind. Without this, serviceName would miss a
# release's suffix.
nameReference:
  - kind: Service
    version: v1
    fieldSpecs:
      - {kind: Deployment, path: spec/serviceName}
