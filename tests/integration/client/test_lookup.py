"""Lookups, against a real name server that can misbehave."""

import asyncio

import dns.name
import dns.rcode
import dns.rrset
import pytest

from executor_client import CallbackRejected, Outcome
from executor_client.core.transport import lookup, resolv_conf
from netpolicy import Category
from tests.integration.client.lab import (
    DNS,
    HOOKS,
    PRIVATE,
    PUBLIC4,
    PUBLIC6,
    SECOND_DNS,
    unguarded_post,
)
from tests.lab.cache import run
from tests.lab.nameserver import Nameserver


def tamper(names, change, kind="AAAA"):
    """Pass each response of this type through `change`, which may return False to withhold it."""
    honest = names.answer

    def answer(query):
        response = honest(query)
        return None if query.question[0].rdtype.name == kind and change(response) is False else response

    names.answer = answer


async def test_every_attempt_asks_for_both_families_even_on_a_warm_connection(lab):
    def long_lived(response):
        response.answer[0].ttl = 3600

    tamper(lab.names, long_lived, "A")
    async with lab.client() as client:
        lab.names.queries.clear()
        for _ in range(3):
            await client.deliver()
    assert lab.names.queries == [(HOOKS, "A"), (HOOKS, "AAAA")] * 3
    assert len({request.connection for request in lab.receiver.requests}) == 1


@pytest.mark.parametrize(
    "rebound", [[PRIVATE], [PUBLIC4, PRIVATE], [PUBLIC4, "fd77::1"], [PUBLIC4, "::ffff:10.77.0.1"], "alias.example"]
)
async def test_rebinding_stops_deliveries_on_a_warm_connection_too(lab, rebound):
    async with lab.client() as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
        lab.names.records |= {HOOKS: rebound, "alias.example": [PRIVATE]}
        category, attempts = await client.deliver()
    assert (category in (Category.PRIVATE, Category.EMBEDDED_IPV4), attempts) == (True, 1)
    assert [request.server for request in lab.receiver.requests] == [PUBLIC4]
    assert "204" in await unguarded_post(PRIVATE, HOOKS)


async def test_the_address_dialled_is_the_one_checked_however_soon_the_name_changes(lab):
    async with lab.client() as client:
        tamper(lab.names, lambda _: lab.names.records.update({HOOKS: [PRIVATE]}), "A")
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert [request.server for request in lab.receiver.requests] == [PUBLIC4]


async def test_a_cname_is_followed_and_the_name_kept(lab):
    lab.names.records |= {HOOKS: "edge.cdn.example", "edge.cdn.example": [PUBLIC6]}
    async with lab.client() as client:
        await client.deliver()
    assert [(request.server, request.sni) for request in lab.receiver.requests] == [(PUBLIC6, HOOKS)]


async def test_an_answer_too_long_for_udp_is_read_whole(lab):
    many = [f"45.33.11.{n}" for n in range(200)]
    lab.names.records[HOOKS] = many
    async with lab.client() as client:
        lab.names.records[HOOKS] = [*many, PRIVATE]
        assert await client.deliver() == (Category.PRIVATE, 1)


async def test_an_answer_of_a_kilobyte_needs_no_tcp(lab):
    async with lab.client() as client:
        lab.names.records[HOOKS] = [*(f"45.33.11.{n}" for n in range(60)), PRIVATE]
        run("nft", "table inet no_tcp { chain input { type filter hook input priority 0; tcp dport 53 reject; }; }")
        try:
            assert await client.deliver() == (Category.PRIVATE, 1)
        finally:
            run("nft", "delete table inet no_tcp")


def other_question(response):
    response.question = [dns.rrset.RRset(dns.name.from_text("other.example"), 1, 28)]


@pytest.mark.parametrize(
    "change",
    [
        lambda response: response.set_rcode(dns.rcode.SERVFAIL),
        lambda response: setattr(response, "id", response.id ^ 1),
        lambda response: False,
        other_question,
    ],
    ids=["server failure", "wrong id", "silence", "wrong question"],
)
async def test_half_an_answer_fails_the_attempt(lab, monkeypatch, change):
    async with lab.client(attempts=1) as client:
        monkeypatch.setattr(lookup, "DEADLINE", 0.3)
        tamper(lab.names, change)
        assert await client.deliver() == (Outcome.DNS_FAILED, 1)
    assert not lab.receiver.requests


async def test_the_controlled_resolvers_refusal_is_a_denial(lab):
    async with lab.client() as client:
        tamper(lab.names, lambda response: response.set_rcode(dns.rcode.REFUSED))
        assert await client.deliver() == (Outcome.EGRESS_DENIED, 1)
        with pytest.raises(CallbackRejected, match="resolver refuses"):
            await client.register()


@pytest.mark.parametrize("seconds", [2.5, 4.2])
async def test_a_slow_answer_counts(lab, seconds):
    async with lab.client(attempts=1) as client:
        lab.names.delay = seconds
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_a_lost_query_is_sent_again(lab):
    async with lab.client(attempts=1) as client:
        lab.names.queries.clear()
        tamper(lab.names, lambda _: len(lab.names.queries) > 2)
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert len(lab.names.queries) == 4


@pytest.mark.parametrize("fault", [lambda _: False, lambda response: response.set_rcode(dns.rcode.SERVFAIL)])
async def test_a_dead_server_is_passed_over_until_the_other_dies(lab, fault):
    first, second = lab.names, Nameserver(lab.names.records)
    tamper(first, fault)
    async with second.serving(SECOND_DNS), lab.client(policy={"resolver": [DNS, SECOND_DNS]}) as client:
        assert [await client.deliver() for _ in range(3)] == [(Outcome.DELIVERED, 1)] * 3
        assert (len(first.queries), len(second.queries)) == (2, 8)
        del first.answer
        tamper(second, fault)
        assert [await client.deliver() for _ in range(3)] == [(Outcome.DELIVERED, 1)] * 3
        assert (len(first.queries), len(second.queries)) == (8, 10)


async def test_the_first_server_gets_its_place_back_from_a_slower_one(lab, monkeypatch):
    monkeypatch.setattr(lookup, "_RACE_EVERY_SECONDS", 0)
    first, second = lab.names, Nameserver(lab.names.records)
    tamper(first, lambda response: response.set_rcode(dns.rcode.SERVFAIL))
    async with second.serving(SECOND_DNS), lab.client(policy={"resolver": [DNS, SECOND_DNS]}) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
        del first.answer
        second.delay = 3
        await client.deliver()
        second.queries.clear()
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert second.queries == []


async def test_the_last_of_many_servers_is_reached(lab, monkeypatch):
    monkeypatch.setattr(lookup, "DEADLINE", 3)
    mute, dead = Nameserver(), [f"45.33.10.{n}" for n in range(60, 64)]
    mute.answer = lambda query: None
    async with mute.serving(*dead), lab.client(policy={"resolver": [*dead, DNS]}) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_a_crashed_replicas_refusals_cost_no_attempt(lab):
    refuse = "udp dport 53 numgen inc mod 1000 < 10 counter reject"
    async with lab.client(attempts=1) as client:
        run("nft", f"table inet crashed {{ chain input {{ type filter hook input priority 0; {refuse}; }}; }}")
        try:
            assert await client.deliver() == (Outcome.DELIVERED, 1)
            assert "packets 10 " in run("nft", "list table inet crashed")
        finally:
            run("nft", "delete table inet crashed")


async def test_a_new_pod_that_the_cni_has_yet_to_let_through_loses_no_registration(lab):
    refuse = "udp dport 53 reject"
    run("nft", f"table inet new {{ chain input {{ type filter hook input priority 0; {refuse}; }}; }}")
    asyncio.get_running_loop().call_later(1, run, "nft", "delete table inet new")
    async with lab.client(attempts=1) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_by_default_the_system_servers_are_asked_and_no_search_domain_is_tried(lab, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "pod.search.example")  # which implies a search domain
    system = Nameserver({HOOKS: [PUBLIC4], "short.name.search.example": [PUBLIC4]})
    async with system.serving("127.0.0.1"), lab.client(policy={"resolver": []}) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
        with pytest.raises(CallbackRejected, match="dns_failed"):
            await client.register("https://short.name/")
    assert {name for name, _ in system.queries} == {HOOKS, "short.name"}


@pytest.fixture
def system_file(tmp_path, monkeypatch):
    monkeypatch.setattr(resolv_conf, "_FILE", file := tmp_path / "resolv.conf")
    return file


@pytest.mark.parametrize(
    ("content", "server"),
    [
        (None, "127.0.0.1"),
        (b"", "127.0.0.1"),
        (b"nameserver\nnameserver localhost\n#nameserver 45.33.10.54\n", "127.0.0.1"),
        (b"nameserver localhost\nnameserver 45.33.10.54\n", SECOND_DNS),
        (b"search a..b\ndomain .x\n# caf\xe9\nnameserver \xff\nnameserver\t45.33.10.54 # ours\r\n", SECOND_DNS),
        (b"nameserver https://dns.example/\nnameserver fe80::1%gone0\nnameserver ::1", "::1"),
    ],
    ids=["missing", "empty", "no good line", "a name", "odd lines", "a URL and a missing link"],
)
async def test_resolv_conf_is_read_as_glibc_reads_it(lab, system_file, content, server):
    if content is not None:
        system_file.write_bytes(content)
    async with Nameserver({HOOKS: [PUBLIC4]}).serving(server), lab.client(policy={"resolver": []}) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_a_changed_resolv_conf_counts_at_once(lab, system_file):
    system_file.write_text(f"nameserver {DNS}\n")
    async with Nameserver({HOOKS: [PUBLIC6]}).serving(SECOND_DNS), lab.client(policy={"resolver": []}) as client:
        await client.deliver()
        system_file.write_text(f"# another network\nnameserver {SECOND_DNS}\n")
        await client.deliver()
    assert [request.server for request in lab.receiver.requests] == [PUBLIC4, PUBLIC6]
