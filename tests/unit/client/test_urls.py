"""What is refused at registration, and again when a stored callback is sent."""

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor_client import CallbackRejected, Outcome, check_url
from executor_client.core.callbacks import Callback, Key
from netpolicy import Category, Policy
from tests.unit.client.rig import ALICE, HOST, PUBLIC, PUBLIC6, URL, Rig, anyone

POLICY = Policy()
BAD_URLS = {
    "": Category.MALFORMED_URL,
    f"https:///{HOST}": Category.MALFORMED_URL,
    f"https://{HOST}\\@10.0.0.1/": Category.MALFORMED_URL,
    f"https://{HOST}/a\r\nHost: other": Category.MALFORMED_URL,
    f"http://{HOST}/": Category.SCHEME,
    f"https://{HOST}:8443/": Category.PORT,
    f"https://user:password@{HOST}/": Category.CREDENTIALS,
    f"https://{HOST}/#": Category.FRAGMENT,
    f"https://{HOST}/{'a' * 8192}": Category.URL_TOO_LONG,
    "https://2130706433/": Category.MALFORMED_URL,
    "https://0x7f.1/": Category.MALFORMED_URL,
    "https://0177.0.0.1/": Category.MALFORMED_URL,
    "https://%31%30.0.0.1/": Category.MALFORMED_URL,
    "https://[::ffff:10.0.0.1]/": Category.EMBEDDED_IPV4,
    "https://10.0.0.1/": Category.PRIVATE,
    "https://169.254.169.254/": Category.METADATA,
    "https://localhost/": Category.INTERNAL_NAME,
}
BAD_ADDRESSES = {
    "127.0.0.1": Category.LOOPBACK,
    "::1": Category.LOOPBACK,
    "192.168.0.1": Category.PRIVATE,
    "fd12::1": Category.PRIVATE,
    "169.254.0.1": Category.LINK_LOCAL,
    "fe80::1": Category.LINK_LOCAL,
    "100.64.0.1": Category.SHARED,
    "192.0.2.1": Category.DOCUMENTATION,
    "198.18.0.1": Category.BENCHMARKING,
    "224.0.0.1": Category.MULTICAST,
    "0.0.0.0": Category.UNSPECIFIED,
    "::": Category.UNSPECIFIED,
    "240.0.0.1": Category.RESERVED,
    "169.254.169.254": Category.METADATA,
    "168.63.129.16": Category.METADATA,
    "::ffff:127.0.0.1": Category.EMBEDDED_IPV4,
}


async def assert_refused_both_times(rig, category, url=URL, **fields):
    with pytest.raises(CallbackRejected) as refusal:
        await rig.registry.put(ALICE, "task", "config", url, **fields)
    assert refusal.value.category == category
    assert not await rig.store.list("task")

    await rig.store.put(Callback(Key("task", "config"), url, **fields), 1)
    rig.publish("task", b"{}")
    await rig.settle()
    assert (rig.outcomes(), rig.outcomes("retry"), rig.internet.requests) == ([category], [], [])


@pytest.mark.parametrize("url", BAD_URLS, ids=lambda url: url[:40])
async def test_a_bad_url_is_refused(rig, url):
    await assert_refused_both_times(rig, BAD_URLS[url], url)


@pytest.mark.parametrize("address", BAD_ADDRESSES)
async def test_a_name_with_a_forbidden_address_is_refused(rig, address):
    rig.internet.dns[HOST] = [address]
    await assert_refused_both_times(rig, BAD_ADDRESSES[address])


@pytest.mark.parametrize("answer", [[PUBLIC, "10.0.0.1"], ["10.0.0.1", PUBLIC], [PUBLIC, PUBLIC6, "fd12::1"]])
async def test_one_private_address_refuses_the_whole_answer(rig, answer):
    rig.internet.dns[HOST] = answer
    await assert_refused_both_times(rig, Category.PRIVATE)


async def test_a_stored_callback_is_judged_by_todays_policy(clock):
    async with Rig(clock, policy=Policy(partners=[{"host": "partner.example"}])) as rig:
        await assert_refused_both_times(rig, Category.NOT_PARTNER)


async def test_only_a_partners_own_addresses_are_dialled(clock):
    async with Rig(clock, policy=Policy(partners=[{"host": HOST, "cidrs": [PUBLIC6]}])) as rig:
        rig.internet.dns[HOST] = [PUBLIC, PUBLIC6]
        await rig.register()
        rig.publish("task", b"{}")
    assert [request.extensions["address"] for request in rig.internet.requests] == [PUBLIC6]


@pytest.mark.parametrize("field", ["token", "scheme", "credentials"])
@pytest.mark.parametrize("value", ["a\r\nHost: b", "a\n", "a\0", " a", "a ", "é", "a" * 16385], ids=lambda v: v[:12])
async def test_a_secret_that_could_leave_its_header_is_refused(rig, field, value):
    await assert_refused_both_times(rig, Outcome.INVALID_HEADER, **{"scheme": "Bearer", field: value})


async def test_credentials_that_could_not_be_sent_are_refused(rig):
    await assert_refused_both_times(rig, Outcome.INVALID_HEADER, credentials="s3cret")


async def test_rebinding_is_caught_at_whichever_attempt_it_happens(rig):
    async def fail_and_rebind(request):
        rig.internet.dns[HOST] = ["169.254.169.254"]
        return httpx.Response(503)

    await rig.register()
    rig.internet.respond = fail_and_rebind
    rig.publish("task", b"1")
    await rig.settle()
    rig.internet.dns[HOST] = [PUBLIC6]
    rig.publish("task", b"2")
    await rig.settle()
    assert [request.extensions["address"] for request in rig.internet.requests] == [PUBLIC, PUBLIC6]
    assert rig.outcomes() == [Category.METADATA] * 2


async def test_a_name_that_does_not_resolve_is_refused(rig):
    with pytest.raises(CallbackRejected, match="could not be resolved"):
        await rig.registry.put(ALICE, "task", "config", "https://typo.example.com/")


pieces = st.sampled_from(
    [*"/\\@:#?.%[] \t\n。\uff0eßİ", "https://", HOST, "10.0.0.1", PUBLIC, "::1", ":443", "xn--", "0x"]
)
noise = st.lists(pieces | st.characters(), max_size=8).map("".join)
labels = st.lists(st.text("aB1ü_ß", min_size=1, max_size=4), min_size=2, max_size=3).map(".".join)
urls = noise | st.tuples(st.sampled_from(["https://", "HTTPS://"]), labels | noise, st.just("/") | noise, noise).map(
    "".join
)


@given(urls)
async def test_any_text_gets_a_verdict_and_the_host_dialled_is_the_host_checked(text):
    try:
        checked = check_url(text, POLICY)
    except CallbackRejected as refusal:
        assert refusal.category in list(Category)
        return
    rig = Rig(lambda: 0, anyone, POLICY)
    rig.internet.dns = {checked.host: [PUBLIC6]}
    async with rig:
        await rig.registry.put(ALICE, "task", "config", text)
        rig.publish("task", b"{}")
    [request] = rig.internet.requests
    assert request.headers["host"] == checked.authority
    assert request.extensions["address"] == str(checked.address or PUBLIC6)
