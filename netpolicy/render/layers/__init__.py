"""The configs of nftables, Unbound and HAProxy. They know a policy, and nothing of Kubernetes."""
