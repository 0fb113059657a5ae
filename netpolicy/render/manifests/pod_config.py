"""The ConfigMap that every guarded pod mounts. It is also the deployment's record of itself.

Invariant: `policy.json` holds only what the client enforces, so that a new kind of setting never reaches an older
client, which would refuse it. The rest is in the record, of which a reader ignores what it does not know.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from netpolicy.core.document import PolicyError, read_document
from netpolicy.core.policy import TRIAL_FILE, Policy
from netpolicy.core.version import VERSION
from netpolicy.render.guard import Guard, require_found
from netpolicy.render.layers.nftables import RULES_REVISION
from netpolicy.render.layout import GATEWAY, IMAGE_FILE, POLICY_FILE, RECORD_FILE, RESOLVER, SERVICES
from netpolicy.render.pod.modes import mode_of, modes_of
from netpolicy.render.text import checksum, program

_JOINED = {"cluster_cidrs", "control_plane_cidrs"}  # policy.json has the operator's and the cluster's as one list
_FOR_CLIENTS = {*_JOINED, "deny_cidrs", "deny_domains", "nat64_prefixes", "partners", "proxy", RESOLVER, GATEWAY}
_NO_RECORD = '{"facts": {"version": "0.1.0", "rules_revision": 0}, "declared": {}}'


class Deployed(NamedTuple):
    """The guard as that ConfigMap has it."""

    guard: Guard
    rules: str
    """What a pod's first container reads."""
    clients_policy: Policy
    version: str
    rules_revision: int

    @property
    def current_checksums(self) -> set[str | None]:
        """What an up-to-date pod reports of its rules. None is a pod that is about to load them."""
        return {None, checksum(self.rules), *self.guard.carried.equivalent_rules}


def pod_files(guard: Guard) -> dict[str, str]:
    require_found(guard)
    facts = guard.facts() | {"version": VERSION, "rules_revision": RULES_REVISION}
    del facts["node_cidrs"]  # they are in policy.json
    declared: dict[str, Any] = {key: [] for key in sorted(_JOINED)} | guard.intent.model_dump(
        mode="json", exclude_defaults=True, exclude=_FOR_CLIENTS - _JOINED
    )
    return {
        **clients_files(guard.policy),
        **{mode.settings_file: mode.settings(guard) for mode in modes_of(guard)},
        **{mode.program: program(mode.program) for mode in modes_of(guard)},
        IMAGE_FILE: guard.options.image,
        RECORD_FILE: json.dumps({"facts": facts, "declared": declared}, indent=1) + "\n",
    }


def clients_files(policy: Policy) -> dict[str, str]:
    settings = policy.model_dump(mode="json", exclude_defaults=True, include=_FOR_CLIENTS)
    trial = {} if policy.enforce_partners else {TRIAL_FILE: compact({"partners": settings.pop("partners")})}
    return {POLICY_FILE: compact(settings), **trial}


def read_pod_files(files: Mapping[str, str], namespace: str) -> Deployed:
    """The reverse of `pod_files`, for those of any version."""
    policy = Policy.parse(read_document(files[POLICY_FILE].encode()))
    facts: dict[str, Any] = {
        "namespace": namespace,
        "image": files[IMAGE_FILE],
        "egress": policy.egress,
        "rules_revision": 1,
    }
    facts |= {"node_cidrs": policy.cluster_cidrs, **{role: getattr(policy, role) for role in SERVICES}}
    try:
        record = json.loads(files.get(RECORD_FILE, _NO_RECORD))
        facts |= record["facts"]
        declared = {key: value for key, value in record["declared"].items() if key in Policy.model_fields}
        declared |= json.loads(files.get(TRIAL_FILE, "{}"))
        guard = Guard.from_facts(policy.model_copy(update=declared | dict.fromkeys(SERVICES, ())), facts)
        return Deployed(
            guard, files.get(mode_of(guard).settings_file, ""), policy, facts["version"], facts["rules_revision"]
        )
    except (AttributeError, ValidationError, json.JSONDecodeError, KeyError, TypeError):
        raise PolicyError(f"{RECORD_FILE} is damaged, or was written by a version that this one cannot read") from None


def compact(settings: dict[str, Any]) -> str:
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
    return value.removesuffix("/32") if isinstance(value, str) and ":" not in value else value
