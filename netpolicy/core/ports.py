"""The ports on which the layers agree."""

HTTPS = 443
DNS = 53
DNS_OVER_TLS = 853

GATEWAY_PINNED = 8443  # a PROXY header with the checked address, then TLS
GATEWAY_SNI = 8444  # plain TLS from unmodified clients
GATEWAY_HEALTH = 8404
GATEWAY_METRICS = 8405

# By a Service's port: a second one on which the server listens, and no other pod is likely to. A CNI that balances
# in the socket shows the firewall a pod's address, and so the firewall must know the servers by their ports.
RARE = {DNS: 61253, GATEWAY_PINNED: 61243, GATEWAY_SNI: 61244}
STEERED_DNS = 61254  # the resolver's port that answers every name with the gateway's address
FORWARDER = 61245  # on the loopback of a pod under such a CNI

# Verification. All of these lie above Linux's usual ephemeral ports.
PROBE_PRIORITY = 5  # of a probe's socket, since a pod may widen those. No IP_TOS gives it, and it takes no privilege
PROBE_SOURCES = range(61000, 61100)  # judged like any other packet, then stopped whatever the verdict
CANARY_SOURCES = range(61100, 61200)  # may reach the canary pod
SAFETY_CHECK = 61200  # on loopback: shows that probes are being stopped
CANARY_OPEN = 61201  # the NetworkPolicy allows it. For the gate, the gateway has this and the next too
CANARY_CLOSED = 61202  # nftables allows it and the NetworkPolicy does not
