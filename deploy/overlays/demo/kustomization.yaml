# A small random model on the CPU, in plaintext. It needs no GPU, weights or certificates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - --demo
          - --device=cpu
          - --cpu_threads=2
          - --queue_mib=256
          - --listen=0.0.0.0:50051
          - --health_listen=0.0.0.0:50052
          - --metrics_listen=0.0.0.0:9464
          - --allow_unauthenticated
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 500m, memory: 512Mi}
          limits: {memory: 2Gi}
      - {op: remove, path: /spec/minReadySeconds}
      - {op: remove, path: /spec/template/spec/containers/0/volumeMounts}
      - {op: remove, path: /spec/template/spec/tolerations}
      - {op: remove, path: /spec/template/spec/volumes}
