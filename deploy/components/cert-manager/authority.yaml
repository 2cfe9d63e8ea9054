# Whoever holds a certificate from this authority may call, so it signs for expertd alone.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: expertd-self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: expertd-ca
spec:
  isCA: true
  commonName: expertd-ca
  secretName: expertd-ca
  duration: 87600h # 10 years
  # cert-manager does not reissue certificates when their authority renews, so it keeps its key.
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Never}
  issuerRef: {name: expertd-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: expertd-ca
spec:
  ca: {secretName: expertd-ca}
