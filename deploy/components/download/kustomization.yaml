# A volume, and a Job that fills it from Hugging Face. It needs a ConfigMap named expertd-download
# with MODEL and REVISION.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
  - job.yaml
patches:
  - target: {kind: Deployment|StatefulSet, name: expertd}
    patch: |
      - op: add
        path: /spec/template/spec/initContainers
        value:
          - name: wait-for-download
            image: expertd
            command: [sh, -c, "until test -e /model/.complete; do sleep 5; done"]
            resources:
              requests: {cpu: 10m, memory: 16Mi}
              limits: {memory: 64Mi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              readOnlyRootFilesystem: true
            volumeMounts:
              - {name: model, mountPath: /model, readOnly: true}
