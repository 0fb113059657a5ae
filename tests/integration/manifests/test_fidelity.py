"""kubectl reads the same values in a manifest before and after `netpolicy inject` has written it anew."""

import itertools
import json
from pathlib import Path

import pytest

from netpolicy.render.layout import FIREWALL
from tests.unit.cli.samples import GUARD, config_map

SCALARS = """
    on On oN off y Y n yes NO true TRUE tRue ~ null Null nULL = 0 -0 +1 007 08 0644 0o644 0O17 0x1F 0X1f -0x1 0b101 -0b1
    1_000 _1 1_ +_1 1e3 1E3 1e+3 1.e3 .5 -.5 +.5e-2 1. 1.0 1.10 1.2.3 ._ 12:30 1:30:00 1:2.5 100m 64Mi 1e 0x 12e34567
    9223372036854775807 18446744073709551615 123456789012345678901234567890 2026-01-02 2026-1-2 2026-01-02T03:04:05Z
    2026-01-02T03:04:05.5+02:00 10.0.0.1 ::1 1,000 a#b $(HOME) grüß 😀 ١٢
""".split()  # noqa: SIM905
STRUCTURES = r"""
  spaced: 2026-01-02 03:04:05
  tagged: [!!str 1, !!int "2", !!float 3, !!bool "true", !!null "", ! 4, !!binary aGk=, !!timestamp 2026-01-02, !own x]
  quoted: ["<<", ".inf", ".nan", "", " a", "a ", "a: b", "#", "\t", "\e[0m", "\0", "\N", "\L", "\_", "\uFEFF", "a\r\nb"]
  lines: ["\n", "a\n\n", "\na", " a\nb", "a \nb", "a\n\tb\n", "\ta\nb", "a\n---\nb\n", "a\n# b\n...\n", "a\n "]
  empty:
  literal: |+
    kept

  folded: >-
    one
    two

      three
  wrapped: one
    two
  base: &base {a: 1, b: 2}
  merged: {a: 0, <<: [*base, {b: 3, c: 4}], c: 5}
  again: [&x 1, *x, &x 2, *x]
  twice: {a: 1, a: 2}
  last: |
    text
"""
RUNNER = """\
apiVersion: example.com/v1
kind: Runner
metadata: {name: agent}
spec: {podSpec: {containers: [{name: app, image: agent}]}}
probe:
"""


def assert_read_alike(shell, probe):
    Path("guard.json").write_text(json.dumps(config_map(GUARD)))
    read = "kubectl label --local -f - -o json seen=yes"
    before = json.loads(shell(read, RUNNER + probe))
    after = json.loads(shell(f"netpolicy inject --guard guard.json | {read}", RUNNER + probe))
    assert after["spec"]["podSpec"]["initContainers"][0]["name"] == FIREWALL
    assert after["probe"] == before["probe"]
    assert json.dumps(after["probe"]) == json.dumps(before["probe"])  # to Python, True is 1


def test_kubectl_reads_the_same_values(shell):
    spellings = [form.format(each) for each, form in itertools.product(SCALARS, ("{}", "'{}'"))]
    keys = [each for each in spellings if each.lower() not in ("~", "null", "18446744073709551615")]
    values = "".join(f"  value{n}: {each}\n" for n, each in enumerate(spellings))
    assert_read_alike(
        shell, values + "".join(f"  key{n}:\n    {each}: x\n" for n, each in enumerate(keys)) + STRUCTURES
    )


@pytest.mark.parametrize("end", ["|\n   a", ">\n   a", "|-\n   a", "|+\n   a\n   ", "|\r\n   a\r"], ids=repr)
def test_a_last_line_needs_no_newline(shell, end):
    assert_read_alike(shell, f"  last: {end}")
