# Every series gets job="expertd", and from the operator its namespace, service and pod.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: expertd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: expertd}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - {port: metrics, interval: 15s}
