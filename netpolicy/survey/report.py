"""A survey's result, as JSON and as text."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from netpolicy.advice.flow import Denial
from netpolicy.render.layout import Manifest, some_of
from netpolicy.render.text import printable

BLIND_SPOTS = (
    "CronJobs, Helm hooks and other pods that did not run meanwhile",
    "connections made only at start-up, or rarely",
    "short connections that the server closed first, or refused; those that the pod closed show for a minute",
    "UDP, unless its socket was connected and open at a sample",
    "names: only public ones and those of exceptions resolve under the guard, and a sample shows addresses alone",
)


@dataclass
class Survey:
    namespace: str
    refused: dict[str, list[str]]
    """By object: why."""
    denied: list[Denial]
    public_https: dict[str, list[str]]
    """By address: the workloads that use it."""
    watched: list[str]
    not_watched: dict[str, str]
    """By workload that has running pods: why."""
    not_running: list[str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not (self.refused or self.denied or self.not_watched)

    @property
    def exceptions(self) -> list[Manifest]:
        """As the policy takes them."""
        return [
            entry | {"reason": f"Used by {some_of(denial.workloads)}"[:500].strip()}
            for denial in self.denied
            for entry in denial.exceptions
        ]

    def as_json(self) -> Manifest:
        return {"ok": self.ok, **asdict(self), "exceptions": self.exceptions, "can_miss": BLIND_SPOTS}

    def as_lines(self) -> list[str]:
        lines = [line for title, body in self._sections() if body for line in (title, *body, "")]
        counts = f"{len(self.watched)} watched, {len(self.not_watched)} not watched"
        lines.append(f"namespace {self.namespace}: {len(self.refused)} refused, {len(self.denied)} denied; {counts}")
        return [printable(line) for line in lines]

    def _sections(self) -> Iterator[tuple[str, list[str]]]:
        refused = [line for subject, reasons in self.refused.items() for line in _item(subject, *reasons)]
        yield "Would be refused, or would not start:", refused
        yield "Would be denied, and can have no exception:", _listed([d for d in self.denied if not d.exceptions])
        yield "Would be denied without an exception:", _listed([d for d in self.denied if d.exceptions])
        entries = [f"  - {json.dumps(entry)}" for entry in self.exceptions]  # JSON means the same to every YAML reader
        yield "Check these, and add them to the policy:", entries and ["exceptions:", *entries]
        yield "Public HTTPS:", [f"  {host}, from {some_of(users)}" for host, users in self.public_https.items()]
        unwatched = self.not_watched | dict.fromkeys(self.not_running, "no pod was running")
        yield "Not watched:", [f"  {name}: {why}" for name, why in unwatched.items()]
        yield "Notes:", [f"  {note}" for note in self.notes]
        yield "A sample can miss:", [f"  {spot}" for spot in BLIND_SPOTS]


def _listed(denials: list[Denial]) -> list[str]:
    return [line for d in denials for line in _item(f"{d.destination}, from {some_of(d.workloads)}", d.advice)]


def _item(title: str, *details: str) -> list[str]:
    return [f"  {title}", *(f"    {detail}" for detail in details if detail)]
