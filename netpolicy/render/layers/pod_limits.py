"""What a server's own firewall takes from each source address, before the server spends anything on it.

The rules name no port, so they cover whatever the server listens on. The kubelet and Prometheus have addresses of
their own, and so limits of their own. What exceeds a rate is dropped, which a client takes for loss and tries again.
"""

from collections.abc import Iterable

from netpolicy.render.layers.capacity import Capacity
from netpolicy.render.text import HEADER, block

TABLE = "netpolicy_limits"
RESOLVER_CONNECTIONS_PER_POD = 32

_SOURCES = {4: "ip saddr", 6: "ip6 saddr"}
_SYN = "tcp flags & (syn | ack) == syn"
_BURST_SECONDS = 2
_QUERY_BYTES = 50
_NEW_CONNECTIONS_A_SECOND = 2000


def resolver_limits(capacity: Capacity) -> str:
    """The resolver's whole firewall. One TCP segment can hold many queries, so long ones count by their size too."""
    rate = capacity.queries_per_second
    size = rate * _QUERY_BYTES
    meters = {
        "queries": ("meta l4proto udp", _faster_than(rate)),
        "segments": ("meta l4proto tcp ct direction original", _faster_than(rate)),
        "bytes": (
            "meta l4proto tcp ct direction original meta length > 200",
            f"limit rate over {size} bytes/second burst {max(size, 2**16)} bytes",
        ),
    }
    sets = [f"set connections{f} {{ type ipv{f}_addr; flags dynamic; size 65535; }}" for f in _SOURCES]
    rules = [
        f"{_SYN} add @connections{f} {{ {source} ct count over {RESOLVER_CONNECTIONS_PER_POD} }} "
        'counter reject with tcp reset comment "connections"'
        for f, source in _SOURCES.items()
    ]
    untracked = """
  # A flood of queries from ever new ports must not fill the table of connections.
  chain untracked_in {
    type filter hook prerouting priority raw; policy accept;
    meta l4proto udp notrack
  }
  chain untracked_out {
    type filter hook output priority raw; policy accept;
    meta l4proto udp notrack
  }
"""
    return HEADER + _table(meters, sets, rules, untracked)


def gateway_limits(capacity: Capacity) -> str:
    """An addition to the gateway's firewall. HAProxy counts the open connections itself, and logs its refusals."""
    return "\n" + _table(
        {"connects": (_SYN, _faster_than(max(capacity.connections_per_pod, _NEW_CONNECTIONS_A_SECOND)))}
    )


def _faster_than(rate: int) -> str:
    return f"limit rate over {rate}/second burst {rate * _BURST_SECONDS} packets"


def _table(
    meters: dict[str, tuple[str, str]], sets: Iterable[str] = (), rules: Iterable[str] = (), more: str = ""
) -> str:
    """`meters` has, by name, the packets that count and the limit on them."""
    metered_sets = [
        f"set {name}{f} {{ type ipv{f}_addr; flags dynamic, timeout; timeout 1m; size 65535; }}"
        for name in meters
        for f in _SOURCES
    ]
    metered_rules = [
        f'{packets} update @{name}{f} {{ {source} {limit} }} counter drop comment "{name}"'
        for name, (packets, limit) in meters.items()
        for f, source in _SOURCES.items()
    ]
    return f"""# Limits for each pod that calls this one.
table inet {TABLE}
delete table inet {TABLE}
table inet {TABLE} {{
{block([*metered_sets, *sets], 2)}
{more}
  chain each_pod {{
    type filter hook input priority filter - 1; policy accept;
    iif lo accept
{block([*metered_rules, *rules], 4)}
  }}
}}
"""
