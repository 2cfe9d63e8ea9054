# For `promtool test rules`, beside a rules.yaml that holds the spec of alerts.yaml. Each check lists
# every alert that is firing at its time.
rule_files: [rules.yaml]
tests:
  - name: no pod at all
    interval: 1m
    promql_expr_test:
      - {expr: &firing 'sum by (alertname, service, pod) (ALERTS{alertstate="firing"})', eval_time: 9m}
      - expr: *firing
        eval_time: 11m
        exp_samples: [{labels: '{alertname="ExpertdAbsent"}', value: 1}]

  - name: one release loads for ever and one cannot be scraped, beside a healthy one
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x40}
      - {series: 'up{job="expertd", service="v2", pod="b"}', values: 1x40}
      - {series: 'up{job="expertd", service="v3", pod="c"}', values: 0x40}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x40}
      - {series: 'expertd_ready{service="v2", pod="b"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="ExpertdDown", service="v2"}', value: 1}
          - {labels: '{alertname="ExpertdDown", service="v3"}', value: 1}

  - name: one of two replicas is not ready
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x40}
      - {series: 'up{job="expertd", service="v1", pod="b"}', values: 1x40}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x40}
      - {series: 'expertd_ready{service="v1", pod="b"}', values: 1 0x40}
      - {series: 'expertd_layer_batches_total{service="v1", pod="a", layer="0"}', values: 0x40}
      - {series: 'expertd_layer_batches_total{service="v1", pod="b", layer="0"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - expr: *firing
        eval_time: 32m
        exp_samples: [{labels: '{alertname="ExpertdServerNotReady", service="v1", pod="b"}', value: 1}]

  - name: a shard vanishes, and comes back after an hour
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x80}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x80}
      - {series: 'expertd_ready{service="v1", pod="b"}', values: 1x4 stale _x60 1x14}
      - {series: 'expertd_layer_batches_total{service="v1", pod="a", layer="0"}', values: 0x80}
      - series: expertd_layer_batches_total{service="v1", pod="b", layer="1"}
        values: 0x4 stale _x60 0x14
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - expr: *firing
        eval_time: 60m
        exp_samples: [{labels: '{alertname="ExpertdLayersMissing", service="v1"}', value: 1}]
      - {expr: *firing, eval_time: 70m}

  - name: an old release is deleted
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x4 stale}
      - {series: 'up{job="expertd", service="v2", pod="b"}', values: 1x40}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x4 stale}
      - {series: 'expertd_ready{service="v2", pod="b"}', values: 1x40}
      - {series: 'expertd_layer_batches_total{service="v1", pod="a", layer="0"}', values: 0x4 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m}

  - name: one server restarts, and another's pod is replaced
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x60}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x60}
      - {series: 'expertd_device_busy_seconds_total{service="v1", pod="a"}', values: 0+9x4 0+9x55}
      - series: expertd_device_busy_seconds_total{service="v1", pod="b", instance="old"}
        values: 0+9x4 stale
      - series: expertd_device_busy_seconds_total{service="v1", pod="b", instance="new"}
        values: _x5 0+9x55
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="ExpertdRestarted", service="v1", pod="a"}', value: 1}]
      - {expr: *firing, eval_time: 40m}

  - name: calls go wrong in three ways, beside a release just under every threshold
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="fine", pod="a"}', values: 1x20}
      - {series: 'expertd_ready{service="fine", pod="a"}', values: 1x20}
      - {series: 'expertd_requests_total{service="fine", status="OK"}', values: 0+991x20}
      - {series: 'expertd_requests_total{service="fine", status="INTERNAL"}', values: 0+9x20}
      - {series: 'expertd_rejections_total{service="fine", reason="queue_full"}', values: 0+9x20}
      - {series: 'expertd_rejections_total{service="fine", reason="invalid"}', values: 0+49x20}
      - {series: 'expertd_rejections_total{service="fine", reason="draining"}', values: 0+99x20}
      - {series: 'expertd_requests_total{service="late", status="OK"}', values: 0+989x20}
      - series: expertd_requests_total{service="late", status="DEADLINE_EXCEEDED"}
        values: 0+11x20
      - {series: 'expertd_requests_total{service="full", status="OK"}', values: 0+1000x20}
      - {series: 'expertd_rejections_total{service="full", reason="queue_full"}', values: 0+11x20}
      - {series: 'expertd_requests_total{service="wrong", status="OK"}', values: 0+1000x20}
      - {series: 'expertd_rejections_total{service="wrong", reason="not_held"}', values: 0+51x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ExpertdCallsFailing", service="late"}', value: 1}
          - {labels: '{alertname="ExpertdOverloaded", service="full"}', value: 1}
          - {labels: '{alertname="ExpertdCallsRefused", service="wrong"}', value: 1}

  - name: small calls wait in one release, and only large ones in another
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x20}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x20}
      - series: expertd_queue_duration_seconds_bucket{service="v1", tokens="1-8", le="0.1"}
        values: 0+98x20
      - series: expertd_queue_duration_seconds_bucket{service="v1", tokens="1-8", le="0.25"}
        values: 0+100x20
      - series: expertd_queue_duration_seconds_bucket{service="v1", tokens="1-8", le="+Inf"}
        values: 0+100x20
      - series: expertd_queue_duration_seconds_bucket{service="v2", tokens="513+", le="0.25"}
        values: 0x20
      - series: expertd_queue_duration_seconds_bucket{service="v2", tokens="513+", le="+Inf"}
        values: 0+100x20
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="ExpertdQueueSlow", service="v1"}', value: 1}]

  - name: two checkpoints behind one name, and two names with one each
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x10}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x10}
      - {series: 'expertd_model_info{service="v1", pod="a", fingerprint="1"}', values: 1x10}
      - {series: 'expertd_model_info{service="v1", pod="b", fingerprint="1"}', values: 1x10}
      - {series: 'expertd_model_info{service="v2", pod="c", fingerprint="2"}', values: 1x10}
      - {series: 'expertd_model_info{service="v3", pod="d", fingerprint="1"}', values: 1x10}
      - {series: 'expertd_model_info{service="v3", pod="e", fingerprint="2"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="ExpertdMixedCheckpoints", service="v3"}', value: 1}]

  - name: one certificate has six days left, and another eight
    interval: 1m
    input_series:
      - {series: 'up{job="expertd", service="v1", pod="a"}', values: 1x15}
      - {series: 'expertd_ready{service="v1", pod="a"}', values: 1x15}
      - {series: 'expertd_tls_expiry_timestamp_seconds{service="v1", pod="a"}', values: 518400x15}
      - {series: 'expertd_tls_expiry_timestamp_seconds{service="v2", pod="b"}', values: 691200x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - expr: *firing
        eval_time: 11m
        exp_samples: [{labels: '{alertname="ExpertdCertificateExpiring", service="v1"}', value: 1}]
