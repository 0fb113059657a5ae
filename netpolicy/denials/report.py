"""The denials, as JSON and as text."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import groupby

from netpolicy.denials.trial import Trial
from netpolicy.render.layout import Manifest, some_of
from netpolicy.render.text import printable

ROWS_A_POD = 20
BLIND_SPOTS = (
    "a callback's host, which nothing logs",
    "what a NetworkPolicy or your own proxy refused. Without the firewall, that is every port but 443",
    "which name had a forbidden address, and so was answered with 0.0.0.0 or ::",
    "the logs of deleted pods, such as the servers before their last rollout, and lines that a node has rotated away",
)


@dataclass
class Row:
    pod: str | None
    """None if it has been deleted."""
    pod_address: str | None
    """Only for such a pod."""
    layer: str
    host: str | None
    address: str | None
    protocol: str | None
    port: int | None
    callback: bool
    destination: str
    """Those in words."""
    reason: str
    count: int
    last: str
    advice: str
    add_to_policy: Manifest | None

    def as_lines(self) -> Iterator[str]:
        yield f"  {self.layer:<8}  {self.destination}  {self.reason}  ({self.count:,}, last at {self.last})"
        yield f"            {self.advice}"
        for key, entries in (self.add_to_policy or {}).items():
            yield f"              {key}: {json.dumps(entries)}"  # JSON means the same to every YAML reader


@dataclass
class Denials:
    namespace: str
    seconds: int
    denials: list[Row]
    """By pod, and then the latest first."""
    not_read: dict[str, list[str]]
    """By cause: the pods."""
    trial: Trial | None
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.denials and not (self.trial and self.trial.unlisted)

    def as_json(self) -> Manifest:
        return {
            **asdict(replace(self, trial=None)),
            "trial": self.trial and self.trial.as_json(),
            "cannot_see": BLIND_SPOTS,
        }

    def as_lines(self) -> list[str]:
        return [printable(line) for line in self._lines()]

    def _lines(self) -> Iterator[str]:
        for (pod, address), group in groupby(self.denials, lambda row: (row.pod, row.pod_address)):
            rows = list(group)
            yield f"pod {pod}" if pod else f"a deleted pod at {address}"
            yield from (line for row in rows[:ROWS_A_POD] for line in row.as_lines())
            if more := len(rows[ROWS_A_POD:]):
                yield f"  and {more:,} more, which --json shows"
            yield ""
        if self.trial:
            yield from (*self.trial.lines(), "")
        if self.not_read:
            yield "Not read:"
            yield from (f"  {some_of(pods)}: {cause}" for cause, pods in self.not_read.items())
            yield ""
        yield "Never seen here:"
        yield from (f"  {spot}" for spot in BLIND_SPOTS)
        yield ""
        yield from (f"note: {note}" for note in self.notes)
        yield f"namespace {self.namespace}: {sum(row.count for row in self.denials):,} denials seen"
