# For `promtool test rules`. Each alert fires for the namespace `bad`, and stays quiet for `good`.
rule_files: [../../../examples/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="netpolicy-gateway", namespace="bad", pod="a"}', values: 0+0x20}
      - {series: 'up{job="netpolicy-gateway", namespace="good", pod="a"}', values: 0+0x20}
      - {series: 'up{job="netpolicy-gateway", namespace="good", pod="b"}', values: 1+0x20}
      - {series: 'netpolicy_gateway_connections{namespace="bad", pod="a"}', values: 7000+0x20}
      - {series: 'netpolicy_gateway_connections{namespace="good", pod="b"}', values: 5000+0x20}
      - {series: 'netpolicy_gateway_connections_limit{namespace="bad", pod="a"}', values: 8000+0x20}
      - {series: 'netpolicy_gateway_connections_limit{namespace="good", pod="b"}', values: 8000+0x20}
      - {series: 'netpolicy_gateway_denials_total{namespace="bad", reason="pod_limit"}', values: 0+0x10 1+0x10}
      - {series: 'netpolicy_gateway_denials_total{namespace="bad", reason="metadata"}', values: 0+0x10 1+0x10}
      - {series: 'netpolicy_gateway_denials_total{namespace="good", reason="pod_limit"}', values: 9+0x20}
      - {series: 'netpolicy_gateway_denials_total{namespace="good", reason="not_partner"}', values: 0+5x20}
      - {series: 'netpolicy_gateway_connections_total{namespace="bad"}', values: 0+100x20}
      - {series: 'netpolicy_gateway_dial_failures_total{namespace="bad"}', values: 0+30x20}
      - {series: 'netpolicy_gateway_unreachable_names_total{namespace="bad"}', values: 0+30x20}
      - {series: 'netpolicy_gateway_connections_total{namespace="good"}', values: 0+100x20}
      - {series: 'netpolicy_gateway_dial_failures_total{namespace="good"}', values: 0+30x20}
      - {series: 'netpolicy_gateway_unreachable_names_total{namespace="good"}', values: 0+0x20}
      - {series: 'a2a_callback_outcomes_total{namespace="bad", stage="delivery", category="timeout"}', values: 3+0x10 4+0x10}
      - {series: 'a2a_callback_outcomes_total{namespace="new", stage="delivery", category="tls_failed"}', values: _x12 1+0x8}
      - {series: 'a2a_callback_outcomes_total{namespace="good", stage="delivery", category="timeout"}', values: 3+0x20}
      - {series: 'a2a_callback_outcomes_total{namespace="good", stage="retry", category="timeout"}', values: 0+5x20}
      - {series: 'a2a_callback_outcomes_total{namespace="new", stage="delivery", category="shutdown", last="true"}', values: _x12 1+0x8}
      - {series: 'a2a_callback_outcomes_total{namespace="good", stage="delivery", category="overflow", last="false"}', values: 0+5x20}
      - {series: 'a2a_callback_outcomes_total{namespace="good", stage="delivery", category="delivered", last="true"}', values: 0+5x20}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GatewayDown", namespace="bad"}', value: 1}
          - {labels: '{alertname="GatewayNearlyFull", namespace="bad"}', value: 1}
          - {labels: '{alertname="PodOverItsLimit", namespace="bad"}', value: 1}
          - {labels: '{alertname="ForbiddenDestinationTried", namespace="bad"}', value: 1}
          - {labels: '{alertname="MostConnectionsFail", namespace="bad"}', value: 1}
          - {labels: '{alertname="DeliveriesUsedUpTheirAttempts", namespace="bad"}', value: 1}
          - {labels: '{alertname="DeliveriesUsedUpTheirAttempts", namespace="new"}', value: 1}
          - {labels: '{alertname="TaskEndNotDelivered", namespace="new"}', value: 1}

  # With no pod left, Prometheus has no target at all.
  - interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="GatewayDown"}', value: 1}
