"""What the supervisor tells the user, on the standard error that it shares with the command."""

import os
from contextlib import suppress

from netpolicy.core.policy import Policy
from netpolicy.denials.lines import READERS, Denied, from_firewall, from_trial
from netpolicy.denials.trial import Trial
from netpolicy.render.text import printable

_WORKLOAD = "the command"


def say(message: str) -> None:
    """In one write, so that lines stay whole."""
    with suppress(OSError):  # the reader has gone
        os.write(2, f"netpolicy: {printable(message)}\n".encode())


class DenialLog:
    """Turns the layers' own lines into ours."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._trial = policy, Trial(policy)

    def of_server(self, role: str, line: str) -> None:
        if role in READERS and (found := READERS[role](line, self._policy)):
            _say_denied(found[1])
        elif tried := from_trial(line):
            self._trial.add(_WORKLOAD, tried[1])
            if not tried[1].is_listed:
                say(f"the list on trial would deny: {tried[1].host or 'a callback'}")

    def of_firewall(self, line: str) -> None:
        if found := from_firewall(line, self._policy):
            _say_denied(found.denied, found.packets)

    def sum_up(self) -> None:
        with suppress(OSError):
            if not self._policy.enforce_partners:  # without our prefix, so that it can be pasted
                os.write(2, "".join(f"{printable(line)}\n" for line in self._trial.lines()).encode())


def _say_denied(denied: Denied, count: int = 1) -> None:
    times = f", {count:,} times" if count > 1 else ""
    say(f"denied by {denied.layer}: {denied.destination} ({denied.reason}){times}")
