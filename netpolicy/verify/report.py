"""What verification found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any
from xml.etree import ElementTree


class Layer(StrEnum):
    CALLBACK = "callback"  # the whole path, to the approved receiver
    CLIENT = "client"
    NFTABLES = "nftables"
    NETWORKPOLICY = "networkpolicy"
    RESOLVER = "resolver"
    GATEWAY = "gateway"
    ADMISSION = "admission"
    POLICY = "policy"


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"  # a hole, drift, or something that should have been provable and was not
    SKIP = "skip"  # does not apply here, and proves nothing


class Basis(StrEnum):
    PROBED = "probed"
    INFERRED = "inferred"  # from the objects in the cluster
    OPEN = "left open"


@dataclass(frozen=True)
class Check:
    layer: Layer
    name: str
    status: Status
    detail: str
    basis: Basis = Basis.PROBED

    @property
    def how(self) -> str:
        return "" if self.status is Status.SKIP and self.basis is not Basis.OPEN else self.basis

    def __str__(self) -> str:
        return f"{self.layer}: {self.name}: {self.detail}"


def check(layer: Layer, name: str, passed: bool, if_passed: str, if_failed: str) -> Check:
    return Check(layer, name, Status.PASS if passed else Status.FAIL, if_passed if passed else if_failed)


@dataclass(frozen=True)
class Coverage:
    """Of a namespace's running pods."""

    probed: int
    running: int


@dataclass(frozen=True)
class Verification:
    target: str
    checks: list[Check]
    notes: list[str] = field(default_factory=list)
    """What the operator should know, though it is no fault."""
    pods: Coverage | None = None
    on_trial: bool = False
    """Whether the partner list is."""

    @property
    def failures(self) -> list[Check]:
        return [each for each in self.checks if each.status is Status.FAIL]

    @property
    def failed_layers(self) -> list[Layer]:
        return [layer for layer in Layer if any(each.layer is layer for each in self.failures)]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def summary(self) -> str:
        counts = Counter(each.status for each in self.checks)
        sound = (
            "forbidden addresses are denied, and the partner list is only on trial"
            if self.on_trial
            else "the guard holds"
        )
        verdict = sound if self.ok else f"FAILED in {', '.join(self.failed_layers)}"
        numbers = f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed, {counts[Status.SKIP]} skipped"
        covered = f"; {self.pods.probed} of {self.pods.running} pods probed" if self.pods else ""
        if opened := [each.name for each in self.checks if each.basis is Basis.OPEN]:
            covered += f"; left open: {', '.join(opened)}"
        return f"{self.target}: {verdict} ({numbers}{covered})"

    def as_lines(self) -> list[str]:
        """The checks, the notes and the summary."""
        rows = [f"{c.status}  {c.layer:<13}  {c.how:<9}  {c.name:<48}  {c.detail}" for c in self.checks]
        return [*rows, *(f"note: {note}" for note in self.notes), self.summary]

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "failed_layers": self.failed_layers, **asdict(self)}

    def as_junit(self) -> bytes:
        counts = Counter(each.status for each in self.checks)
        totals = {"tests": len(self.checks), "failures": counts[Status.FAIL], "skipped": counts[Status.SKIP]}
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(root, "testsuite", {k: str(n) for k, n in totals.items()}, name=self.target)
        for each in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=each.layer, name=each.name)
            if each.status is not Status.PASS:
                ElementTree.SubElement(
                    case, "failure" if each.status is Status.FAIL else "skipped", message=each.detail
                )
        xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
        return xml
