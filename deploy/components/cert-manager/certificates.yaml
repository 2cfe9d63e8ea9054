apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: expertd
spec:
  secretName: expertd-tls
  commonName: expertd
  dnsNames: [expertd]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {name: expertd-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: expertd-client
spec:
  secretName: expertd-client-tls
  commonName: expertd-client
  usages: [digital signature, client auth]
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {name: expertd-ca}
