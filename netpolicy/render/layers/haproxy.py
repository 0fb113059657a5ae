"""The egress gateway: HAProxy in TCP mode, which reads the SNI and never ends TLS.

Invariants: both listeners share one frontend, which counts each pod's connections, and one backend, whose default
server is the refusal; the address that it judges last is the address that it dials. Each family has its own list,
since HAProxy compares an IPv4 address with IPv6 patterns as ::ffff:a.b.c.d, which is forbidden.
"""

import json
from collections.abc import Iterator

from netpolicy.core import ports
from netpolicy.core.category import SEEN_BY_THE_CLIENT_ALONE, Category
from netpolicy.core.policy import Policy
from netpolicy.core.table import FAMILIES
from netpolicy.render.layers.capacity import POD_SIDE_BUFFER, Capacity
from netpolicy.render.text import HEADER, block, checksum, document, network_text, port_range, program

HEALTH_PATH = "/healthz"
POD_LIMIT, NO_HOSTNAME = "pod_limit", "no_hostname"  # the reasons for a denial that only the gateway has

_NEVER_SEEN_HERE = {*SEEN_BY_THE_CLIENT_ALONE, Category.INTERNAL_NAME}
_REASONS = [*(each for each in Category if each not in _NEVER_SEEN_HERE), NO_HOSTNAME, POD_LIMIT]
_REFUSALS, _OBSERVERS = 256, 32  # connections at once
CHOOSER_SOCKET, _CHOOSING_SECONDS = "chooser", 10
_QUERIES_FOR_A_TURN = 64  # a turn makes at most 8 queries a second, so a pod gets an eighth of the gateway's
_PROGRAMS = ("choose_address.lua", "log_trial.lua", "metrics.lua", "choose_address.py")

_LOG_LINE = (
    "listener=%[var(sess.listener)] from=%[var(sess.pod)] to=%[var(sess.to)] server=%s denial=%[var(sess.denial)]"
    " end=%ts bytes=%U/%B ms=%Tt probe=%[var(sess.probe)] host=%[var(sess.host)]"
)
_RULE = "tcp-request content"
_JUDGE_ADDRESS = (
    f"{_RULE} set-var(sess.denial) dst,map_ip(forbidden4.map) if !denied !ipv6",
    f"{_RULE} set-var(sess.denial) dst,map_ip(forbidden6.map) if !denied ipv6",
)
_COUNT_DENIAL = f"{_RULE} track-sc1 var(sess.denial) table events if denied"
_ANYWHERE = "set-var(sess.anywhere) bool(true)"  # the name may be at any public address
_NOT_PARTNER = f"{_RULE} set-var(sess.denial) str({Category.NOT_PARTNER}) if !denied"
_FIND_PARTNER = (
    "acl partner var(sess.partner) -m found",
    "acl by_name var(sess.partner) -m str by_name",
    "acl egress_host str(=),concat(,sess.name) -m end -f egress-hosts.lst",
    f"{_RULE} set-var(sess.partner) str(=),concat(,sess.name),map_end(partners.map)",
)
_LISTED_BY_NAME = "by_name || !pinned egress_host"


def haproxy_files(policy: Policy, capacity: Capacity | None = None) -> dict[str, str]:
    """haproxy.cfg and the files that it names, to be read from the working directory."""
    capacity = capacity or Capacity()
    files = {"haproxy.cfg": _config(policy, capacity), "no-certificates.lst": HEADER}
    files["chooser.json"] = _chooser_settings(policy, capacity)
    files |= {name: program(name) for name in _PROGRAMS}
    for family in FAMILIES:
        spans = policy.table.spans[family]
        lines = (f"{network_text(network)} {span.rule.category}" for span in spans for network in span.networks())
        files[f"forbidden{family}.map"] = document(lines)
    if policy.listed.restricts:
        hosts = {host: host if cidrs else "by_name" for host, cidrs in policy.listed.ranges.items() if host}
        narrowest_first = sorted(hosts, key=lambda host: (host.startswith("*"), -host.count("."), host))
        files["partners.map"] = document(f"{_suffix(host)} {hosts[host]}" for host in narrowest_first)
        files["egress-hosts.lst"] = document(map(_suffix, policy.egress_hosts))
        if not policy.enforce_partners:
            files["entries.map"] = document(f"{_suffix(host)} {entry_mark(host)}" for host in narrowest_first)
    return files


def entry_mark(pattern: str) -> str:
    """Tells in the log that a partner is in use, where its name may not stand."""
    return checksum(pattern)[:12]


def _suffix(pattern: str) -> str:
    """Patterns are matched against the end of "=" + name, so that one lookup serves both kinds."""
    return pattern.removeprefix("*") if pattern.startswith("*") else f"={pattern}"


def _chooser_settings(policy: Policy, capacity: Capacity) -> str:
    settings = {
        "socket": CHOOSER_SOCKET,
        "seconds": _CHOOSING_SECONDS,
        "port": ports.HTTPS,
        "resolver": [str(address) for address in policy.resolver],
        "record_types": ["A", "AAAA"] if 4 in _families(policy) else ["AAAA", "A"],
        "forbidden": [f"forbidden{family}.map" for family in FAMILIES],
        "partners": {host or "-": list(map(str, cidrs)) for host, cidrs in policy.partner_set.ranges.items() if cidrs},
        "turns_per_pod": capacity.queries_per_second // _QUERIES_FOR_A_TURN,
        "waiting_per_pod": capacity.connections_per_pod,
    }
    return json.dumps(settings, indent=1) + "\n"


def _families(policy: Policy) -> set[int]:
    return {address.version for address in policy.gateway} or set(FAMILIES)


def _config(policy: Policy, capacity: Capacity) -> str:
    families = _families(policy)
    bind = "bind :::{} v4v6".format if 6 in families else "bind 0.0.0.0:{}".format
    servers = [f"nameserver ns{i} {address}:{ports.DNS}" for i, address in enumerate(policy.resolver)]
    partners = policy.partner_set.restricts
    pinned, by_sni = ((port, ports.RARE[port]) for port in (ports.GATEWAY_PINNED, ports.GATEWAY_SNI))
    lookup = "if !denied needs_lookup"
    return f"""{HEADER}global
  log stdout format raw local0
  nbthread {capacity.threads}
  # The sum of the frontends' own limits, so that none can take another's place.
  maxconn {capacity.connections + 3 * _REFUSALS + 2 * _OBSERVERS}
  # Fixed, so that stalled connections fit the memory limit. Linux doubles each figure.
  tune.rcvbuf.client {POD_SIDE_BUFFER // 2}
  tune.sndbuf.client {POD_SIDE_BUFFER // 2}
  tune.rcvbuf.server {capacity.buffer // 2}
  tune.sndbuf.server {capacity.buffer // 2}

  setenv CHOOSER_SOCKET {CHOOSER_SOCKET}
  setenv CHOOSING_SECONDS {_CHOOSING_SECONDS}
  lua-load choose_address.lua
  setenv CONNECTIONS_PER_POD {capacity.connections_per_pod}
  setenv REASONS {",".join(_REASONS)}
  lua-load metrics.lua
  lua-load log_trial.lua

resolvers controlled
{block(servers or ["parse-resolv-conf"], 2)}
  accepted_payload_size 1232
  hold valid 1s

defaults
  mode tcp
  retries 0
  timeout connect 5s
  timeout client 30s
  timeout server 30s
  timeout tunnel 15m  # once the destination is dialled; outlasts a model API's longest silence
  timeout client-fin 30s
  option clitcpka
  # A NAT forgets a silent flow: Azure's after 240 s, and AWS's after 350 s. The answer would then never arrive.
  option srvtcpka
  srvtcpka-idle 30s
  srvtcpka-intvl 30s

frontend traffic
  # The guard's client: a PROXY header with the address that it checked, then TLS.
{block(map(bind, pinned), 2)}
  # Unmodified clients, sent here by the pod's firewall. The address that they dialled is lost.
{block(map(bind, by_sni), 2)}
  maxconn {capacity.connections}
  log global
  # One line a connection. A callback has no host here.
  log-format "{_LOG_LINE}"
  acl pinned dst_port {pinned[0]} {pinned[1]}
  acl denied var(sess.denial) -m found

  # No byte has been read yet. So src is the real peer, and a connection that stays silent counts too.
  tcp-request connection set-var(sess.pod) src,ipmask(32,128)  # turns ::ffff:a.b.c.d into a.b.c.d
  tcp-request connection set-var(sess.listener) str(by_sni)
  tcp-request connection set-var(sess.listener) str(pinned) if pinned
  tcp-request connection track-sc0 src table pods
  tcp-request connection set-var(sess.denial) str({POD_LIMIT}) if {{ sc0_conn_cur gt {capacity.connections_per_pod} }}
  tcp-request connection expect-proxy layer4 if pinned !denied

  # Over its limit a pod gets a closed connection, which a client may retry.
  {_COUNT_DENIAL}
  {_RULE} reject if denied
  default_backend judge

backend pods
  stick-table type ipv6 size 64k expire 10s store conn_cur

backend events
  stick-table type string size 1k store conn_cnt

backend judge
  acl pinned var(sess.listener) -m str pinned
  acl denied var(sess.denial) -m found
  acl ipv6 dst -m sub :
  acl named var(sess.name) -m found
  acl needs_lookup var(sess.lookup) -m found
  acl probe var(sess.probe) -m found
  acl asked var(sess.asked) -m found
  acl has_address var(sess.address) -m found
  tcp-request inspect-delay {_CHOOSING_SECONDS + 5}s
  {_RULE} set-var(sess.to) dst if pinned
  {_RULE} reject unless {{ req.ssl_hello_type 1 }}
  {_RULE} set-var(sess.name) req.ssl_sni,lower if {{ req.ssl_sni -m reg -i '^[a-z0-9_.-]{{1,254}}\\z' }}
  {_RULE} set-var(sess.host) var(sess.name) if !pinned
  {_RULE} set-var(sess.lookup) bool(true) if !pinned
  {_RULE} set-var(sess.probe) bool(true) if pinned {{ src_port {port_range(ports.PROBE_SOURCES, ":")} }}

  # The pin.
  {_RULE} set-var(sess.denial) str({Category.PORT}) if pinned !{{ dst_port {ports.HTTPS} }}
{block((f"{rule} pinned" for rule in _JUDGE_ADDRESS), 2)}
{block(_partner_names(policy) if partners else [f"{_RULE} {_ANYWHERE}", ""], 2)}
  # Our own lookup, by HAProxy itself if the chooser is down. One that fails closes the connection.
  {_RULE} set-var(sess.denial) str({NO_HOSTNAME}) {lookup} !named
  {_RULE} lua.choose_address {lookup}
  {_RULE} track-sc2 str(no_chooser) table events {lookup} !asked
  {_RULE} do-resolve(sess.address,controlled,ipv{min(families)}) var(sess.name) {lookup} !asked
  {_RULE} track-sc1 str(no_address) table events {lookup} !has_address
  {_RULE} reject {lookup} !has_address
  {_RULE} set-dst var(sess.address) {lookup}
  {_RULE} set-var(sess.to) dst {lookup}
{block((f"{rule} needs_lookup" for rule in _JUDGE_ADDRESS), 2)}
{block(_partner_addresses(policy) if partners else () if policy.enforce_partners else _trial(policy), 2)}
  {_COUNT_DENIAL} !probe
  use-server sink if !denied probe
  use-server dial if !denied
  server refusal abns@refusal
  server sink abns@sink weight 0
  server dial 0.0.0.0:{ports.HTTPS} weight 0

# A denial is a TLS alert, so that a client can tell it from an outage.
frontend refusal
  bind abns@refusal ssl strict-sni crt-list no-certificates.lst
  maxconn {_REFUSALS}
  backlog 4096
  timeout client 5s

# A verification probe that would have been dialled gets an HTTP error here instead.
frontend sink
  bind abns@sink
  mode http
  maxconn {_REFUSALS}
  backlog 4096
  timeout client 5s

# A pod without a firewall starts once it has reached the first port of one replica, and been kept from the second.
frontend gate
  {bind(ports.CANARY_OPEN)}
  {bind(ports.CANARY_CLOSED)}
  mode http
  maxconn {_REFUSALS}
  backlog 4096
  timeout http-request 2s
  stick-table type ipv6 size 64k expire 10s store conn_cur
  tcp-request connection track-sc0 src
  tcp-request connection reject if {{ dst_port {ports.CANARY_CLOSED} }} || {{ sc0_conn_cur gt 4 }}
  http-request return status 200 content-type text/plain lf-string "replica=%[dst,ipmask(32,128)]"

frontend health
  {bind(ports.GATEWAY_HEALTH)}
  mode http
  maxconn {_OBSERVERS}
  monitor-uri {HEALTH_PATH}

frontend metrics
  {bind(ports.GATEWAY_METRICS)}
  mode http
  maxconn {_OBSERVERS}
  http-request use-service lua.metrics if {{ path /metrics }}
  http-request return status 404
"""


def _partner_names(policy: Policy) -> Iterator[str]:
    yield ""
    yield "# Partners, by name. For one without addresses our own lookup replaces the pin."
    yield from _FIND_PARTNER
    yield f"{_RULE} set-var(sess.lookup) bool(true) if by_name"
    yield f"{_RULE} {_ANYWHERE} if {_LISTED_BY_NAME}"
    if policy.partner_set.restricts_names:
        yield f"{_NOT_PARTNER} !partner !pinned !egress_host"
    yield ""


def _partner_addresses(policy: Policy) -> Iterator[str]:
    yield from ("", "# Partners, by address.", *_find_listed(policy), f"{_NOT_PARTNER} !listed", "")


def _trial(policy: Policy) -> Iterator[str]:
    yield from ("", "# The list on trial. Its verdict is logged, and decides nothing.", *_FIND_PARTNER)
    yield from _find_listed(policy)
    yield f"{_RULE} set-var(sess.entry) str(=),concat(,sess.name),map_end(entries.map)"
    yield f"{_RULE} track-sc1 str(trial) table events if !denied !probe !listed"
    yield from (f"{_RULE} lua.log_trial if !denied !probe", "")


def _find_listed(policy: Policy) -> Iterator[str]:
    listed = f"{_RULE} set-var(sess.listed) bool(true) if"
    yield "acl listed var(sess.listed) -m found"
    yield f"{listed} {_LISTED_BY_NAME}"
    for host, cidrs in policy.listed.ranges.items():
        name = f" {{ var(sess.partner) -m str {host} }}" if host else ""
        yield from (f"{listed}{name} {{ dst {cidr} }}" for cidr in cidrs)
