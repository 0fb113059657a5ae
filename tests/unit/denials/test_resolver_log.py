"""The filter between Unbound and the resolver's log. Its input is as Unbound 1.17 writes it."""

import pytest

from netpolicy.programs import log_refusals
from netpolicy.programs.log_refusals import NAMES_A_SECOND, thinned


def reply(name, code="REFUSED", more_bytes=0, pod="10.244.0.9", timing="0.000000 1"):
    return f"[1798303340] unbound[33:0] reply: {pod} {name}. A IN {code} {timing} {len(name) + 18 + more_bytes}\n"


def logged(*lines):
    return [line.strip() for line in thinned(lines, frozenset({"internal"}))]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(log_refusals.time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (reply("stranger.example"), "denial=refused host=stranger.example"),
        (reply("sub.partner.example", "NXDOMAIN"), "denial=nxdomain host=sub.partner.example"),
        (reply("db.internal", more_bytes=11), "denial=refused host=db.internal"),
        (reply("REDIS", more_bytes=11), "denial=refused host=REDIS"),
        (reply("CALLBACK.EXAMPLE"), "denial=refused host=-"),
        (reply("CALLBACK.EXAMPLE", "NXDOMAIN", 11), "denial=nxdomain host=-"),
        (reply("stranger.example", more_bytes=11), "denial=refused host=stranger.example"),
    ],
)
def test_a9_a_name_is_logged_only_if_it_is_no_callbacks(line, said):
    assert logged(line) == [f"from=10.244.0.9 {said}"]


def test_other_replies_leave_no_line_and_unbounds_own_messages_stay():
    assert logged(
        reply("a.example", "NOERROR", 16),
        reply("a.example", "SERVFAIL"),
        reply("a.example", "NXDOMAIN", 70),
        reply("a.example", "NXDOMAIN", timing="0.002337 0"),
        "[1] unbound[33:0] reply: a.example in some later format\n",
        "[1] unbound[33:0] error: ssl handshake failed\n",
    ) == ["[1] unbound[33:0] error: ssl handshake failed"]


def test_a_lookup_is_one_line_and_a_later_one_another(clock):
    def lines():
        yield from [reply("a.example")] * 4
        clock[0] += 2
        yield reply("a.example")

    assert len(list(thinned(lines(), frozenset()))) == 2


def test_one_pod_cannot_flood_the_log():
    *_, last_of_the_flood, other = lines = logged(
        *(reply(f"n{n}.example") for n in range(500)), reply("a.b", pod="::1")
    )
    assert len(lines) == NAMES_A_SECOND + 2
    assert (last_of_the_flood, other) == ("from=10.244.0.9 denial=unlogged host=-", "from=::1 denial=refused host=a.b")
