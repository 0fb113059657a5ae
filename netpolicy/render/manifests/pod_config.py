"""The ConfigMap that every guarded pod mounts. It is also the deployment's record of itself.

Invariants: every released client can read `policy.json`, so it holds the keys of format 1 and no other. Whatever a
later version needs goes into the record, of which a reader ignores what it does not know.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from netpolicy.core.document import PolicyError, read_document
from netpolicy.core.policy import Policy
from netpolicy.core.version import UNRECORDED_VERSION
from netpolicy.render.guard import Facts, Guard, require_found
from netpolicy.render.layout import IMAGE_FILE, POLICY_FILE, RECORD_FILE, RULES_FILE, SERVICES
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.render.pod.spec import checksum

_JOINED = ("cluster_cidrs", "control_plane_cidrs")  # policy.json has the operator's and the cluster's as one list
_ENDPOINT = {"address": True, "port": True, "pods": {"namespace", "labels", "port"}}
FORMAT_1: dict[str, Any] = {
    **dict.fromkeys((*_JOINED, "deny_cidrs", "deny_domains", "nat64_prefixes", "egress_hosts", *SERVICES), True),
    "partners": {"__all__": {"host", "cidrs"}},
    "exceptions": {"__all__": {**_ENDPOINT, "host": True, "reason": True}},
    "upstreams": {"__all__": {"address", "tls_name"}},
    "proxy": _ENDPOINT,
}


class Deployed(NamedTuple):
    """The guard as that ConfigMap has it."""

    guard: Guard
    policy: Policy
    rules: str

    @property
    def facts(self) -> Facts:
        return self.guard.facts

    @property
    def current_checksums(self) -> set[str | None]:
        """What an up-to-date pod reports of its rules. None is a pod that is about to load them."""
        return {None, checksum(self.rules), *self.facts.equivalent_rules}


def pod_files(guard: Guard) -> dict[str, str]:
    require_found(guard)
    for_clients = guard.policy.as_clients_read_it
    declared = {*_JOINED, "exceptions"} if guard.intent.exceptions != for_clients.exceptions else set(_JOINED)
    record = {
        "facts": guard.facts.model_dump(mode="json", exclude={"node_cidrs"}, exclude_none=True),
        "declared": guard.intent.model_dump(mode="json", include=declared, exclude_none=True),
    }
    return {
        POLICY_FILE: _compact(for_clients.model_dump(mode="json", exclude_defaults=True, include=FORMAT_1)),
        RULES_FILE: executor_rules(guard.firewall_policy),
        IMAGE_FILE: guard.facts.image,
        RECORD_FILE: json.dumps(record, indent=1) + "\n",
    }


def read_pod_files(files: Mapping[str, str], namespace: str) -> Deployed:
    """The reverse of `pod_files`, for those of any version."""
    policy = Policy.parse(read_document(files[POLICY_FILE].encode()))
    found = {"namespace": namespace, "image": files[IMAGE_FILE], "egress": policy.egress, "version": UNRECORDED_VERSION}
    found |= {role: getattr(policy, role) for role in SERVICES}
    try:
        record = json.loads(files.get(RECORD_FILE, '{"facts": {}, "declared": {}}'))
        # The nodes are not recorded twice: joining the whole list again gives the same policy.
        facts = Facts.model_validate({**found, **record["facts"], "node_cidrs": policy.cluster_cidrs})
        declared = {key: record["declared"].get(key, getattr(policy, key)) for key in (*_JOINED, "exceptions")}
    except (AttributeError, ValidationError, json.JSONDecodeError, KeyError, TypeError):
        raise PolicyError(f"{RECORD_FILE} is damaged, or was written by a version that this one cannot read") from None
    intent = policy.model_copy(update=declared | dict.fromkeys(SERVICES, ()))
    if intent.moving_exceptions:
        policy = policy.model_copy(update={"exceptions": [*policy.exceptions, *intent.moving_exceptions]})
    guard = Guard(intent, facts)
    return Deployed(guard, guard.for_this_cni(policy), files.get(RULES_FILE, ""))


def _compact(settings: dict[str, Any]) -> str:
    """A key a line, with no space and no prefix length on a single IPv4 address: 10,000 partners have to fit."""
    lines = (
        f'"{key}":{json.dumps(_without_slash_32(value), separators=(",", ":"))}' for key, value in settings.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _without_slash_32(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_slash_32(item) if key == "cidrs" else item for key, item in value.items()}
    if isinstance(value, list):
        return [_without_slash_32(item) for item in value]
    return value if ":" in value else value.removesuffix("/32")
