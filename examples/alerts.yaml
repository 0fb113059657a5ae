# Prometheus rules. The gateway's expect the job `netpolicy-gateway`, with the labels `namespace` and `pod`,
# as in prometheus.yaml. With the Prometheus Operator, this file is the `spec` of a PrometheusRule.
groups:
  - name: netpolicy-gateway
    rules:
      - alert: GatewayDown
        expr: max by (namespace) (up{job="netpolicy-gateway"}) == 0 or absent(up{job="netpolicy-gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the gateway answers, so callbacks may not be leaving.

      - alert: GatewayNearlyFull
        expr: netpolicy_gateway_connections / netpolicy_gateway_connections_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is near its limit. Raise servers.replicas or servers.connections."

      - alert: PodOverItsLimit
        expr: sum by (namespace) (increase(netpolicy_gateway_denials_total{reason="pod_limit"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A pod has more connections than servers.connections_per_pod. netpolicy denials names it.

      - alert: ForbiddenDestinationTried
        expr: >-
          sum by (namespace, reason)
          (increase(netpolicy_gateway_denials_total{reason=~"metadata|control_plane|cluster"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A pod asked the gateway for a forbidden address ({{ $labels.reason }}). netpolicy denials names it."

      - alert: MostConnectionsFail
        expr: >-
          sum by (namespace)
          (rate(netpolicy_gateway_dial_failures_total[5m]) + rate(netpolicy_gateway_unreachable_names_total[5m]))
          / sum by (namespace) (rate(netpolicy_gateway_connections_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most connections reach no destination. Check the resolver and the cluster's way to the Internet.

  # These need the client's metrics, exported by OpenTelemetry. A series appears with its first count, which
  # `increase` does not see, so the second half looks for new ones.
  - name: executor-client
    rules:
      - alert: DeliveriesUsedUpTheirAttempts
        expr: >-
          sum by (namespace, category) (
            increase(a2a_callback_outcomes_total{stage="delivery", category=~"(dns|connect|tls)_failed|timeout|bad_response|receiver_unavailable|interrupted"}[10m]) > 0
            or a2a_callback_outcomes_total{stage="delivery", category=~"(dns|connect|tls)_failed|timeout|bad_response|receiver_unavailable|interrupted"}
            unless a2a_callback_outcomes_total offset 10m
          )
        labels: {severity: warning}
        annotations:
          summary: "A receiver has missed events ({{ $labels.category }}). With SqlStore they can be listed and resent."

      - alert: TaskEndNotDelivered
        expr: >-
          sum by (namespace, category) (
            increase(a2a_callback_outcomes_total{stage="delivery", last="true", category!~"delivered|deleted|skipped"}[10m]) > 0
            or a2a_callback_outcomes_total{stage="delivery", last="true", category!~"delivered|deleted|skipped"}
            unless a2a_callback_outcomes_total offset 10m
          )
        labels: {severity: warning}
        annotations:
          summary: "A receiver does not know that its task has ended ({{ $labels.category }}). The log names the task."
