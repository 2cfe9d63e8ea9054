# Scraping and alerts for the Prometheus Operator, and a dashboard for Grafana's sidecar. One copy
# serves every release in a namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - alerts.yaml
  - service-monitor.yaml
configMapGenerator:
  - name: expertd-dashboard
    files: [expertd.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
