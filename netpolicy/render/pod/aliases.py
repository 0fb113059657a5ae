"""The names under which a pod finds the exceptions that have a fixed address."""

from netpolicy.core.policy import Policy
from netpolicy.render.layout import Manifest


def with_host_aliases(spec: Manifest, policy: Policy) -> Manifest:
    """The spec of a pod that finds the policy's exceptions by name, and at no address that they had earlier."""
    if not (aliased := aliased_hosts(policy)):
        return spec
    ours, kept = alias_names(policy), []
    for alias in spec.get("hostAliases") or []:
        own = [name for name in alias.get("hostnames") or [] if name not in aliased]
        if names := own + ours.get(alias["ip"], []):
            kept.append({"ip": alias["ip"], "hostnames": names})
    taken = {alias["ip"] for alias in kept}
    return spec | {"hostAliases": kept + [{"ip": ip, "hostnames": ours[ip]} for ip in ours if ip not in taken]}


def alias_names(policy: Policy) -> dict[str, list[str]]:
    """The exceptions' names, by address."""
    names: dict[str, set[str]] = {}
    for peer in policy.fixed_exceptions:
        names.setdefault(str(peer.address), set()).add(peer.host)
    return {address: sorted(hosts) for address, hosts in names.items()}


def aliased_hosts(policy: Policy) -> list[str]:
    """Those whose addresses are the guard's to tell, by an alias or through the resolver."""
    return list(dict.fromkeys([*(peer.host for peer in policy.fixed_exceptions), *policy.moving_ranges]))
