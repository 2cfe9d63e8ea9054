# Headless: the name gives every ready pod's address, and the client chooses among them.
apiVersion: v1
kind: Service
metadata:
  name: expertd
  labels: {app.kubernetes.io/name: expertd}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: expertd}
  ports:
    - {name: grpc, port: 50051}
    - {name: metrics, port: 9464}
