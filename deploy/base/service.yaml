apiVersion: v1
kind: Service
metadata:
  name: expertd
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: expertd}
  ports:
    - {name: grpc, port: 50051}
    - {name: metrics, port: 9464}
