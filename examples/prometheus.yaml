# Scrapes the gateway that serves the namespace `agents`. Prometheus must run in `servers.monitoring_namespace`.
rule_files: [alerts.yaml]

scrape_configs:
  - job_name: netpolicy-gateway
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [agents-guard]}
        selectors: [{role: pod, label: app.kubernetes.io/component=gateway}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
