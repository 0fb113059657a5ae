"""The egress gateway: HAProxy in TCP mode, which reads the SNI and never ends TLS.

Invariants: both listeners share one backend, whose default server is the refusal; the address that it judges last
is the address that it dials. Each family has its own list, since HAProxy compares an IPv4 address with IPv6
patterns as ::ffff:a.b.c.d, which is forbidden.
"""

from collections.abc import Iterator

from netpolicy.core import ports
from netpolicy.core.category import Category
from netpolicy.core.policy import Policy
from netpolicy.core.table import FAMILIES
from netpolicy.render.text import HEADER, block, document, port_range

HEALTH_PATH = "/healthz"

_LOG_LINE = (
    "listener=%f from=%[var(sess.pod)] to=%[var(sess.to)] server=%s denial=%[var(sess.denial)] end=%ts bytes=%U/%B"
    " host=%[var(sess.host)]"
)
_RULE = "tcp-request content"
_JUDGE_ADDRESS = (
    f"{_RULE} set-var(sess.denial) dst,map_ip(forbidden4.map) if !denied !ipv6",
    f"{_RULE} set-var(sess.denial) dst,map_ip(forbidden6.map) if !denied ipv6",
)
# A listener of both families sees an IPv4 peer as ::ffff:a.b.c.d.
_NOTE_POD = "tcp-request session set-var(sess.pod) fc_src,ipmask(32,128)"
_NOT_PARTNER = f"{_RULE} set-var(sess.denial) str({Category.NOT_PARTNER}) if !denied"


def haproxy_files(policy: Policy) -> dict[str, str]:
    """haproxy.cfg and the files that it names, to be read from the working directory."""
    files = {"haproxy.cfg": _config(policy), "no-certificates.lst": HEADER}
    for family in FAMILIES:
        spans = policy.table.spans[family]
        files[f"forbidden{family}.map"] = document(f"{n} {s.rule.category}" for s in spans for n in s.networks())
    if policy.partner_set.restricts:
        hosts = {host: host if cidrs else "by_name" for host, cidrs in policy.partner_set.ranges.items() if host}
        narrowest_first = sorted(hosts, key=lambda host: (host.startswith("*"), -host.count("."), host))
        files["partners.map"] = document(f"{_suffix(host)} {hosts[host]}" for host in narrowest_first)
        files["egress-hosts.lst"] = document(map(_suffix, policy.egress_hosts))
    return files


def _suffix(pattern: str) -> str:
    """Patterns are matched against the end of "=" + name, so that one lookup serves both kinds."""
    return pattern.removeprefix("*") if pattern.startswith("*") else f"={pattern}"


def _config(policy: Policy) -> str:
    families: set[int] = {address.version for address in policy.gateway} or set(FAMILIES)
    bind = "bind :::{} v4v6".format if 6 in families else "bind 0.0.0.0:{}".format
    servers = [f"nameserver ns{i} {address}:{ports.DNS}" for i, address in enumerate(policy.resolver)]
    partners = policy.partner_set.restricts
    return f"""{HEADER}global
  log stdout format raw local0
  maxconn 4000

resolvers controlled
{block(servers or ["parse-resolv-conf"], 2)}
  accepted_payload_size 1232
  hold valid 1s

defaults
  mode tcp
  retries 0
  timeout connect 5s
  timeout client 15m  # outlasts a model API's longest silence
  timeout server 15m
  timeout client-fin 30s
  option clitcpka
  # One line a connection. fc_src is the real peer, whatever its PROXY header claims. A callback has no host here.
  log-format "{_LOG_LINE}"

# The guard's client: a PROXY header with the address that it checked, then TLS.
frontend pinned
  {bind(ports.GATEWAY_PINNED)} accept-proxy
  {bind(ports.RARE[ports.GATEWAY_PINNED])} accept-proxy
  log global
  {_NOTE_POD}
  tcp-request session set-var(sess.pinned) bool(true)
  tcp-request session set-var(sess.to) dst
  default_backend judge

# Unmodified clients, sent here by the pod's firewall. The address that they dialled is lost.
frontend by_sni
  {bind(ports.GATEWAY_SNI)}
  {bind(ports.RARE[ports.GATEWAY_SNI])}
  log global
  {_NOTE_POD}
  default_backend judge

backend judge
  acl pinned var(sess.pinned) -m found
  acl denied var(sess.denial) -m found
  acl ipv6 dst -m sub :
  acl named var(sess.name) -m found
  acl needs_lookup var(sess.lookup) -m found
  tcp-request inspect-delay 5s
  {_RULE} reject unless {{ req.ssl_hello_type 1 }}
  {_RULE} set-var(sess.name) req.ssl_sni,lower if {{ req.ssl_sni -m reg -i '^[a-z0-9_.-]{{1,254}}\\z' }}
  {_RULE} set-var(sess.host) var(sess.name) if !pinned
  {_RULE} set-var(sess.lookup) bool(true) if !pinned

  # The pin.
  {_RULE} set-var(sess.denial) str({Category.PORT}) if pinned !{{ dst_port {ports.HTTPS} }}
{block((f"{rule} pinned" for rule in _JUDGE_ADDRESS), 2)}
{block(_partner_names(policy), 2) if partners else ""}
  # Our own lookup. One that fails closes the connection, which a client may retry.
  {_RULE} set-var(sess.denial) str(no_hostname) if !denied needs_lookup !named
  {_RULE} do-resolve(sess.address,controlled,ipv{min(families)}) var(sess.name) if !denied needs_lookup
  {_RULE} reject if !denied needs_lookup !{{ var(sess.address) -m found }}
  {_RULE} set-dst var(sess.address) if !denied needs_lookup
  {_RULE} set-var(sess.to) dst if !denied needs_lookup
{block((f"{rule} needs_lookup" for rule in _JUDGE_ADDRESS), 2)}
{block(_partner_addresses(policy), 2) if partners else ""}
  use-server sink if !denied pinned {{ src_port {port_range(ports.PROBE_SOURCES, ":")} }}
  use-server dial if !denied
  server refusal abns@refusal
  server sink abns@sink weight 0
  server dial 0.0.0.0:{ports.HTTPS} weight 0

# A denial is a TLS alert, so that a client can tell it from an outage.
frontend refusal
  bind abns@refusal ssl strict-sni crt-list no-certificates.lst

# A verification probe that would have been dialled gets an HTTP error here instead.
frontend sink
  bind abns@sink
  mode http

frontend health
  {bind(ports.GATEWAY_HEALTH)}
  mode http
  monitor-uri {HEALTH_PATH}
"""


def _partner_names(policy: Policy) -> Iterator[str]:
    yield ""
    yield "# Partners, by name. For one without addresses our own lookup replaces the pin."
    yield "acl partner var(sess.partner) -m found"
    yield "acl by_name var(sess.partner) -m str by_name"
    yield "acl egress_host str(=),concat(,sess.name) -m end -f egress-hosts.lst"
    yield f"{_RULE} set-var(sess.partner) str(=),concat(,sess.name),map_end(partners.map)"
    yield f"{_RULE} set-var(sess.lookup) bool(true) if by_name"
    if policy.partner_set.restricts_names:
        yield f"{_NOT_PARTNER} !partner !pinned !egress_host"
    yield ""


def _partner_addresses(policy: Policy) -> Iterator[str]:
    yield ""
    yield "# Partners, by address."
    listed = f"{_RULE} set-var(sess.listed) bool(true) if"
    yield f"{listed} by_name || !pinned egress_host"
    for host, cidrs in policy.partner_set.ranges.items():
        name = f" {{ var(sess.partner) -m str {host} }}" if host else ""
        yield from (f"{listed}{name} {{ dst {cidr} }}" for cidr in cidrs)
    yield f"{_NOT_PARTNER} !{{ var(sess.listed) -m found }}"
    yield ""
