"""The controlled resolver.

Invariant: an answer with one forbidden address is replaced whole, by 0.0.0.0 or ::. Dropping only that address
(Unbound's `private-address`) would make a mixed answer look clean to the client.
"""

from collections.abc import Iterator

from netpolicy.core import ports
from netpolicy.core.names import patterns_for
from netpolicy.core.policy import Policy
from netpolicy.core.table import FAMILIES
from netpolicy.render.text import HEADER, block, document

SINKS = {4: "0.0.0.0", 6: "::"}

# Names with which verification sees the filters work.
_OWN_ZONE = "netpolicy.alt"
MIXED_NAME, NOWHERE_NAME = f"mixed.{_OWN_ZONE}", f"nowhere.{_OWN_ZONE}"
_OWN_RECORDS = [
    *(f"{MIXED_NAME}. {record}" for record in ("A 1.0.0.0", "A 192.0.2.1", "AAAA 2003::", "AAAA 2001:db8::1")),
    f"{NOWHERE_NAME}. A {SINKS[4]}",
]
_APEX = ("$TTL 5", "@ SOA localhost. nobody.invalid. 1 3600 600 86400 5", "@ NS localhost.")
_BUILT_IN_ZONES = ("home.arpa", "127.in-addr.arpa", "1" + ".0" * 31 + ".ip6.arpa")  # Unbound would answer these


def unbound_files(policy: Policy) -> dict[str, str]:
    """unbound.conf and the files that it names, to be read from the working directory."""
    patterns = policy.partner_set.open_patterns
    files = {
        "unbound.conf": _config(policy, patterns),
        "forbidden.conf": document(["server:", block(_sinks(policy), 2)]),
        "verify.zone": _zone(_OWN_ZONE, _OWN_RECORDS),
    }
    if patterns:
        files["partners.rpz"] = _zone("partners.rpz", list(_unlisted_halves(patterns)))
    return files


def _config(policy: Policy, patterns: frozenset[str] | None) -> str:
    refused = [f'local-zone: "{zone}." always_refuse' for zone in (*sorted(policy.internal_domains), *_BUILT_IN_ZONES)]
    if patterns is not None:
        zones = sorted({_OWN_ZONE, *(pattern.removeprefix("*.") for pattern in patterns)})
        refused += ["", "# Partners and egress hosts alone.", 'local-zone: "." always_refuse']
        refused += [f'local-zone: "{zone}." always_transparent' for zone in zones]
    upstreams = [f"forward-addr: {u.address}@{ports.DNS_OVER_TLS}#{u.tls_name}" for u in policy.upstreams]
    response_policy = '\nrpz:\n  name: "partners.rpz."\n  zonefile: "partners.rpz"\n' if patterns else ""
    return f"""{HEADER}server:
  interface: 0.0.0.0
  interface: ::0
  access-control: 0.0.0.0/0 allow  # the NetworkPolicy decides who may ask
  access-control: ::/0 allow
  access-control-view: 127.0.0.1/32 startup
  username: ""
  chroot: ""
  directory: ""
  pidfile: ""
  use-syslog: no
  do-daemonize: no
  hide-identity: yes
  hide-version: yes
  module-config: "respip iterator"
  tls-system-cert: yes
  incoming-num-tcp: 100
  outgoing-num-tcp: 100

  # Cluster, internal and reverse names.
  unblock-lan-zones: yes
{block(refused, 2)}

include: "forbidden.conf"

# Never the node's resolv.conf: a cloud's own resolver serves private zones.
forward-zone:
  name: "."
  forward-tls-upstream: yes
{block(upstreams, 2)}

# The pod's own startup probe asks an upstream for the root, whatever the partners are.
view:
  name: startup
  local-zone: "." always_transparent

# Verification asks for these names. The stub keeps them from being forwarded.
stub-zone:
  name: "{_OWN_ZONE}."
auth-zone:
  name: "{_OWN_ZONE}."
  zonefile: "verify.zone"
  for-downstream: no
{response_policy}"""


def _sinks(policy: Policy) -> Iterator[str]:
    for family, kind in zip(FAMILIES, ("A", "AAAA"), strict=True):
        for network in policy.table.networks[family]:
            yield f'response-ip: {network} redirect  response-ip-data: {network} "{kind} {SINKS[family]}"'


def _unlisted_halves(patterns: frozenset[str]) -> Iterator[str]:
    """A local zone opens a name and all under it. Close the half that was not listed.

    Saying "passthru" for the other half lets its CNAMEs lead anywhere, even under its own name.
    """
    for zone in sorted({pattern.removeprefix("*.") for pattern in patterns}):
        for owner in (zone, f"*.{zone}"):
            yield f"{owner} CNAME {'.' if patterns.isdisjoint(patterns_for(owner)) else 'rpz-passthru.'}"


def _zone(origin: str, records: list[str]) -> str:
    return block([HEADER.replace("#", ";", 1) + f"$ORIGIN {origin}.", *_APEX, *records]) + "\n"
