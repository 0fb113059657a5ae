# yaml-language-server: $schema=../docs/policy.schema.json
cluster_cidrs: [10.244.0.0/16, 34.118.224.0/20]
control_plane_cidrs: [35.200.1.2]
deny_cidrs: [161.26.0.0/16]
deny_domains: [corp.example.com]

partners:
  - host: hooks.partner.example
    cidrs: [93.184.216.32/29]
  - host: "*.events.example"
egress_hosts: [api.model.example]

exceptions:
  - host: postgres.internal
    address: 10.20.0.5
    port: 5432
    reason: The task store and the callback store
  # The other two forms. A Service is read from the cluster, so `netpolicy render` then needs --discover.
  # - {service: cache/redis, reason: The task queue}
  # - {host: db.acme.example, port: 5432, cidrs: [10.20.0.0/22], reason: A managed database}
