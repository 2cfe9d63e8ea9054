# A model split by layer: the base's pod in a StatefulSet, whose I-th pod holds the I-th run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configurations:
  - references.yaml
patches:
  - target: {kind: Deployment}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: StatefulSet}
      - {op: remove, path: /spec/minReadySeconds}
      - {op: remove, path: /spec/progressDeadlineSeconds}
      - {op: remove, path: /spec/strategy}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --shard=$(SHARD)/$(SHARDS)}
  - path: stateful-set.yaml
