"""What a partner list on trial would have denied, and which of its entries nobody used."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from netpolicy.core.document import PolicyError
from netpolicy.core.names import patterns_for
from netpolicy.core.policy import Policy
from netpolicy.denials.lines import Tried
from netpolicy.render.layers.haproxy import entry_mark
from netpolicy.render.layout import Manifest, some_of

CALLBACKS, NO_NAME = "callbacks, whose task ids the client logs", "a connection without a hostname"


class Trial:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.unlisted: dict[str, Counter[str]] = defaultdict(Counter)
        """By workload: the connections to each host."""
        self._used: set[str | None] = set()

    def add(self, workload: str, tried: Tried) -> None:
        self._used |= {tried.entry, *map(entry_mark, patterns_for(tried.host) if tried.host else ())}
        if not tried.is_listed:
            self.unlisted[workload][CALLBACKS if tried.is_callback else tried.host or NO_NAME] += 1

    @property
    def egress_hosts(self) -> list[str]:
        """The whole key, with what was missing. Empty if nothing was."""
        missing = set(filter(_can_be_listed, {host for hosts in self.unlisted.values() for host in hosts}))
        return sorted({*missing, *self._policy.egress_hosts}) if missing else []

    @property
    def unused(self) -> list[str]:
        listed = {*filter(None, self._policy.listed.ranges), *self._policy.egress_hosts}
        return sorted(pattern for pattern in listed if entry_mark(pattern) not in self._used)

    def as_json(self) -> Manifest:
        return {"would_deny": self.unlisted, "egress_hosts": self.egress_hosts, "unused": self.unused}

    def lines(self) -> Iterator[str]:
        yield f"The partner list is on trial. It would have denied{':' if self.unlisted else ' nothing.'}"
        for workload, hosts in sorted(self.unlisted.items()):
            yield f"  {workload}"
            yield from (f"    {host}  ({count:,})" for host, count in hosts.most_common())
        if hosts_to_list := self.egress_hosts:
            yield "Check these, and put them in the policy:"
            yield "egress_hosts:"
            yield from (f"  - {json.dumps(host)}" for host in hosts_to_list)
        if self.unused:
            yield f"Listed, and used by nobody: {some_of(self.unused)}"
        if not self.unlisted:
            yield "Once every workload has had its turn, remove enforce_partners from the policy."


def _can_be_listed(host: str) -> bool:
    """A pod chose this text."""
    with suppress(PolicyError):
        return Policy.parse({"partners": [], "egress_hosts": [host]}).egress_hosts == (host,) and "*" not in host
    return False
