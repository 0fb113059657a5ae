"""The controlled resolver.

Invariant: an answer with one forbidden address is replaced whole, by 0.0.0.0 or ::. Dropping only that address
(Unbound's `private-address`) would make a mixed answer look clean to the client. The one way to a forbidden address
is to ask for an exception's exact name.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

from netpolicy.core import ports
from netpolicy.core.names import canonical_name, patterns_for
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.render.layers.unbound_running import RUNNING
from netpolicy.render.text import HEADER, block, document, program

SINKS = {4: "0.0.0.0", 6: "::"}
RECORD_TYPES = {4: "A", 6: "AAAA"}

# Names with which verification sees the filters work.
_OWN_ZONE = "netpolicy.alt"
MIXED_NAME, NOWHERE_NAME = f"mixed.{_OWN_ZONE}", f"nowhere.{_OWN_ZONE}"
_OWN_RECORDS = [
    *(f"{MIXED_NAME}. {record}" for record in ("A 1.0.0.0", "A 192.0.2.1", "AAAA 2003::", "AAAA 2001:db8::1")),
    f"{NOWHERE_NAME}. A {SINKS[4]}",
]
_APEX = ("$TTL 5", "@ SOA localhost. nobody.invalid. 1 3600 600 86400 5", "@ NS localhost.")
_BUILT_IN_ZONES = ("home.arpa", "127.in-addr.arpa", "1" + ".0" * 31 + ".ip6.arpa")  # Unbound would answer these

# The exceptions' names are a response policy zone, which matches exact names and can be replaced in one step.
_EXCEPTIONS = "exceptions.rpz"
_PUBLIC = "public.rpz"  # no other name is asked upstream
_TOP_LEVEL_DOMAINS = re.sub(
    "#.*", "", resources.files(__package__).joinpath("top_level_domains.txt").read_text()
).split()
_FOLLOWER, _FOLLOWED = "follow_names.py", "followed.json"


@dataclass(frozen=True)
class ClusterNames:
    """What a cluster adds to a policy."""

    services: Mapping[str, Sequence[Address]] = field(default_factory=dict)
    """The addresses of the exceptions' Services, under each of their names."""
    dns: Sequence[Address] = ()
    """Where to follow a name whose address changes. Empty: at the upstreams."""
    search: Sequence[str] = ()
    """The domains under which an unguarded pod tries a name there. The last is the cluster's own."""
    steered_to: Sequence[Address] = ()
    """The gateway's addresses, if some pods have no firewall to send their clients there."""


def unbound_files(policy: Policy, cluster: ClusterNames | None = None, writable: str = "/dev/shm") -> dict[str, str]:
    """unbound.conf and the files that it names, to be read from the working directory.

    `writable` is a folder. A read-only container has only the default.
    """
    cluster = cluster or ClusterNames()
    names = {*cluster.services, *(peer.host for peer in policy.moving_exceptions)}
    closed_above = {name for name in names if not _subdomains_resolve(name, policy)}
    files = {
        "forbidden.conf": document(["server:", block(_sinks(policy), 2)]),
        "verify.zone": _zone(_OWN_ZONE, _OWN_RECORDS),
    }
    zones = {}
    if names:
        records = [
            f"{name} {RECORD_TYPES[a.version]} {a}" for name, addresses in cluster.services.items() for a in addresses
        ]
        zone = _zone(_EXCEPTIONS, records)
        file = zones[_EXCEPTIONS] = f"{writable}/{_EXCEPTIONS}" if policy.moving_exceptions else _EXCEPTIONS
        files |= _following(policy, cluster, zone, file) if policy.moving_exceptions else {file: zone}
    if halves := list(_unlisted_halves(policy.partner_set.open_patterns or frozenset(), closed_above)):
        files["partners.rpz"] = _zone("partners.rpz", halves)
        zones["partners.rpz"] = "partners.rpz"
    if not policy.partner_set.restricts_names:
        files[_PUBLIC] = _zone(
            _PUBLIC, ["* CNAME .", *(f"*.{each} CNAME rpz-passthru." for each in _open_domains(policy))]
        )
        zones[_PUBLIC] = _PUBLIC
    control = _control(writable) if policy.moving_exceptions else ""
    return {"unbound.conf": _config(policy, closed_above, zones, cluster.steered_to) + control, **files}


def launcher(files: Mapping[str, str]) -> list[str]:
    """What comes before a server's command line, given its files."""
    return ["python3", "-I", _FOLLOWER, _FOLLOWED] if _FOLLOWER in files else []


def is_under_a_public_domain(name: str, policy: Policy) -> bool:
    _, dot, top = name.rpartition(".")
    return bool(dot) and (top in _TOP_LEVEL_DOMAINS or top in _open_domains(policy))


def _open_domains(policy: Policy) -> Collection[str]:
    """Unbound cannot count labels, so only this list tells `peer` and `redis.cache` from public names."""
    listed = {name.rpartition(".")[2] for name in (*filter(None, policy.listed.ranges), *policy.egress_hosts)}
    return dict.fromkeys((*_TOP_LEVEL_DOMAINS, "alt", "example", *sorted(listed)))


def _subdomains_resolve(name: str, policy: Policy) -> bool:
    patterns = policy.partner_set.open_patterns
    return not policy.is_internal(name) and (patterns is None or not patterns.isdisjoint(patterns_for(f"*.{name}")))


def _following(policy: Policy, cluster: ClusterNames, zone_head: str, zone_file: str) -> dict[str, str]:
    def asked_as(name: str) -> list[str]:
        searched = (
            cluster.search if cluster.dns and cluster.search and not name.endswith(f".{cluster.search[-1]}") else ()
        )
        return list(filter(canonical_name, [*(f"{name}.{domain}" for domain in searched), name]))

    ranges = policy.moving_ranges
    config = {
        "ranges": {name: list(map(str, networks)) for name, networks in ranges.items()},
        "asked_as": {name: asked_as(name) for name in ranges},
        "servers": [(str(a), "") for a in cluster.dns] or [(str(u.address), u.tls_name) for u in policy.upstreams],
        "zone": _EXCEPTIONS,
        "zone_file": zone_file,
        "zone_head": zone_head,
    }
    return {_FOLLOWED: json.dumps(config, indent=1) + "\n", _FOLLOWER: program(_FOLLOWER)}


def _config(policy: Policy, opened: set[str], zone_files: dict[str, str], steered_to: Sequence[Address]) -> str:
    """`opened` are exceptions' names in zones that are refused. Of two policy zones, the first one decides."""
    closed = (*sorted(policy.internal_domains), *_BUILT_IN_ZONES)
    refused = [f'local-zone: "{zone}." always_refuse' for zone in closed if zone not in opened]
    if (patterns := policy.partner_set.open_patterns) is not None:
        zones = {_OWN_ZONE, *(pattern.removeprefix("*.") for pattern in patterns)}
        refused += ["", "# Partners and egress hosts alone.", 'local-zone: "." always_refuse']
        refused += [f'local-zone: "{zone}." always_transparent' for zone in sorted(zones - opened)]
    if opened:
        refused += ["", f"# Exceptions, which {_EXCEPTIONS} answers."]
        refused += [f'local-zone: "{zone}." always_transparent' for zone in sorted(opened)]
    upstreams = [f"forward-addr: {u.address}@{ports.DNS_OVER_TLS}#{u.tls_name}" for u in policy.upstreams]
    response_policy = "".join(f'\nrpz:\n  name: "{zone}."\n  zonefile: "{file}"\n' for zone, file in zone_files.items())
    return f"""{HEADER}server:
{block(_listeners(steered=bool(steered_to)), 2)}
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
{block(RUNNING, 2)}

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
{response_policy}{_steered_view(steered_to) if steered_to else ""}"""


def _listeners(*, steered: bool) -> Iterator[str]:
    """The NetworkPolicy decides who may ask. An access-control line would override a port's view."""
    for port in (ports.DNS, ports.RARE[ports.DNS], *([ports.STEERED_DNS] if steered else [])):
        for interface in (f"0.0.0.0@{port}", f"::0@{port}"):
            yield f"interface: {interface}"
            yield from [f"interface-action: {interface} allow"] if steered else []
            yield from [f"interface-view: {interface} steered"] if port == ports.STEERED_DNS else []
    yield from [] if steered else ["access-control: 0.0.0.0/0 allow", "access-control: ::/0 allow"]


def _steered_view(gateway: Sequence[Address]) -> str:
    """Forbidden answers too: without a firewall, 0.0.0.0 is the pod itself. A family without data is empty."""
    everything = {4: "0.0.0.0/0", 6: "::/0"}
    data = (f'response-ip-data: {everything[each.version]} "{RECORD_TYPES[each.version]} {each}"' for each in gateway)
    return f"""
# For pods without a firewall, every address but an exception's is the gateway's.
view:
  name: steered
{block([*(f"response-ip: {each} redirect" for each in everything.values()), *data], 2)}
"""


def _control(writable: str) -> str:
    return f"""
# For {_FOLLOWER}, which rewrites that zone.
remote-control:
  control-enable: yes
  control-interface: "{writable}/unbound.sock"
"""


def _sinks(policy: Policy) -> Iterator[str]:
    for family, kind in RECORD_TYPES.items():
        for network in policy.table.networks[family]:
            yield f'response-ip: {network} redirect  response-ip-data: {network} "{kind} {SINKS[family]}"'


def _unlisted_halves(patterns: frozenset[str], more_zones: set[str]) -> Iterator[str]:
    """A local zone opens a name and all under it. Close the half that was not listed.

    Saying "passthru" for the other half lets its CNAMEs lead anywhere, even under its own name.
    """
    for zone in sorted({pattern.removeprefix("*.") for pattern in patterns} | more_zones):
        for owner in (zone, f"*.{zone}"):
            yield f"{owner} CNAME {'.' if patterns.isdisjoint(patterns_for(owner)) else 'rpz-passthru.'}"


def _zone(origin: str, records: list[str]) -> str:
    return block([HEADER.replace("#", ";", 1) + f"$ORIGIN {origin}.", *_APEX, *records]) + "\n"
