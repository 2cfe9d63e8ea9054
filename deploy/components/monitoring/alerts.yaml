# docs/deploying.md says what to do on each alert. alerts_test.yaml has their tests.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: expertd
spec:
  groups:
    - name: expertd
      rules:
        - alert: ExpertdAbsent
          expr: absent(up{job="expertd"})
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Prometheus finds no expertd pod.

        - alert: ExpertdDown
          expr: |
            group by (namespace, service) (up{job="expertd"})
            unless on (namespace, service) expertd_ready == 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.service }} has no ready server."

        # A shard that cannot be scheduled is no target at all, so this goes by what was once held.
        - alert: ExpertdLayersMissing
          expr: |
            count by (namespace, service) (
              group by (namespace, service, layer) (last_over_time(expertd_layer_batches_total[1d]))
              unless on (namespace, service, layer)
              (expertd_layer_batches_total and on (namespace, pod) expertd_ready == 1)
            )
            and on (namespace, service) expertd_ready == 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "No ready server of {{ $labels.service }} holds {{ $value }} of its layers."

        - alert: ExpertdCallsFailing
          expr: |
            sum by (namespace, service)
              (rate(expertd_requests_total{status=~"INTERNAL|UNKNOWN|DEADLINE_EXCEEDED"}[5m]))
            / sum by (namespace, service) (rate(expertd_requests_total[5m]))
            > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: >-
              {{ $value | humanizePercentage }} of calls to {{ $labels.service }} fail or time out.

        - alert: ExpertdServerNotReady
          expr: |
            group by (namespace, service, pod) (up{job="expertd"})
            unless on (namespace, pod) expertd_ready == 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} has not been ready for 30 minutes."

        # A server that loses its device exits before a scrape can say so. A new pod has a new
        # address, so a rollout starts new series and resets none.
        - alert: ExpertdRestarted
          expr: max by (namespace, service, pod) (resets(expertd_device_busy_seconds_total[30m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "The server in {{ $labels.pod }} has restarted."

        - alert: ExpertdOverloaded
          expr: |
            sum by (namespace, service)
              (rate(expertd_rejections_total{reason=~"overloaded|queue_full"}[5m]))
            / sum by (namespace, service) (rate(expertd_requests_total[5m]))
            > 0.01
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $value | humanizePercentage }} of calls to {{ $labels.service }} are shed.

        - alert: ExpertdQueueSlow
          expr: |
            histogram_quantile(0.99, sum by (namespace, service, le)
              (rate(expertd_queue_duration_seconds_bucket{tokens="1-8"}[5m])))
            > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: >-
              Small calls to {{ $labels.service }} wait {{ $value | humanizeDuration }} at the 99th
              percentile.

        - alert: ExpertdCallsRefused
          expr: |
            sum by (namespace, service)
              (rate(expertd_rejections_total{reason=~"invalid|too_large|not_held|precondition"}[5m]))
            / sum by (namespace, service) (rate(expertd_requests_total[5m]))
            > 0.05
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.service }} refuses {{ $value | humanizePercentage }} of calls as wrong.

        - alert: ExpertdMixedCheckpoints
          expr: |
            count by (namespace, service)
              (group by (namespace, service, fingerprint) (expertd_model_info))
            > 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.service }} serves {{ $value }} different checkpoints."

        # cert-manager renews a certificate of 90 days when it has 30 left.
        - alert: ExpertdCertificateExpiring
          expr: |
            min by (namespace, service) (expertd_tls_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              A TLS certificate of {{ $labels.service }} expires in {{ $value | humanizeDuration }}.
