# A first call, and all that any caller needs: the label, the certificate and the server's name.
apiVersion: v1
kind: Pod
metadata:
  name: caller
  namespace: expertd
  labels: {expertd-client: "true"}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: caller
      image: REGISTRY/expertd:TAG
      command: [expertctl]
      args:
        - load
        - --target=expertd-v1:50051
        - --tls_server_name=expertd
        - --tls_cert=/tls/tls.crt
        - --tls_key=/tls/tls.key
        - --tls_ca=/tls/ca.crt
        - --callers=2
        - --tokens=1,8
        - --walk
        - --duration=1s
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: tls, mountPath: /tls, readOnly: true}
  volumes:
    - name: tls
      secret: {secretName: expertd-client-tls}
