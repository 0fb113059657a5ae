"""GuardedHttpClient on the in-memory Internet."""

import asyncio
import json
import traceback

import httpx
import pytest

from executor_client import GuardedHttpClient, Limits, check_url, current_policy
from executor_client.core.outcome import AttemptFailed, Outcome
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.unit.client.rig import HOST, PUBLIC, URL
from tests.unit.policy.test_cases import URLS

SECRET_URL = f"{URL}?key=s3cret"
OTHER = "other.example.com"


class Http(GuardedHttpClient):
    def __init__(self, respond=lambda request: httpx.Response(204), **limits):
        self.internet, self.reports = FakeInternet({HOST: [PUBLIC], OTHER: [PUBLIC]}, respond), []
        super().__init__(policy=Policy(), limits=Limits(**limits), on_report=self.reports.append, network=self.internet)

    async def failure(self, call):
        """The error's type and category, once it is seen to be reported and to give nothing away."""
        before = len(self.reports)
        with pytest.raises(httpx.HTTPError) as raised:
            (await call).raise_for_status()
        error = raised.value
        text = "".join(traceback.format_exception(error, limit=0)) + repr(error) + repr(error.__context__)
        assert "s3cret" not in text and HOST not in text
        assert str(error).endswith(f"({error.category})") and error.request.method
        assert [report.category for report in self.reports[before:]] == [error.category]
        return type(error), error.category


@pytest.fixture
async def http(clock):
    async with Http() as http:
        yield http


async def hang(request):
    await asyncio.sleep(1000 if request.url.host == HOST else 0)
    return httpx.Response(204)


async def chunks(*parts):
    for part in parts:
        yield part


async def test_a_post_arrives_as_it_was_given(http):
    response = await http.post(URL, json={"a": "é"}, params={"b": "c d"}, headers={"X-Token": "t"}, auth=("u", "p"))
    [request] = http.internet.requests
    assert (response.raise_for_status().status_code, response.elapsed.days) == (204, 0)
    assert (request.url, json.loads(request.content)) == (f"{URL}?b=c+d", {"a": "é"})
    assert dict(request.headers) == {
        "host": HOST,
        "content-length": str(len(request.content)),
        "content-type": "application/json",
        "user-agent": "a2a-callback-guard",
        "x-token": "t",
        "authorization": "Basic dTpw",
    }
    assert [(report.stage, report.category, report.status) for report in http.reports] == [
        ("delivery", "delivered", 204)
    ]


async def test_a1_a2_a3_each_url_gets_the_verdict_of_the_other_clients(http):
    for case in URLS:
        try:
            url = check_url(case["url"], Policy())
        except ValueError as denial:
            assert await http.failure(http.post(case["url"])) == (httpx.RequestError, denial.category), case
        else:
            http.internet.dns[url.host] = [PUBLIC]
            await http.post(case["url"])
            sent = http.internet.requests.pop()
            assert (sent.headers["host"], sent.url) == (url.authority, f"https://{url.authority}{url.target}"), case
        assert not http.internet.requests


@pytest.mark.parametrize(
    ("url", "category"),
    [
        (f"https://user:s3cret@{HOST}/", "credentials"),
        (f"{SECRET_URL}#", "fragment"),
        (f"http://{HOST}/", "scheme"),
        (f"https://{HOST}:8443/", "port"),
        ("https://10.0.0.1/", "private"),
    ],
)
async def test_a_request_that_was_built_elsewhere_is_judged_too(http, url, category):
    assert await http.failure(http.send(httpx.Request("POST", url))) == (httpx.RequestError, category)
    assert not http.internet.requests


async def test_a_url_that_a_hook_changes_is_judged_too(http):
    async def elsewhere(request):
        request.url = request.url.copy_with(host="10.0.0.1")

    http.event_hooks = {"request": [elsewhere]}
    assert await http.failure(http.post(URL)) == (httpx.RequestError, "private")


@pytest.mark.parametrize("url", [f"https://{HOST}:s3cret/", "https://xn--a.s3cret.example.com/", "/s3cret"])
async def test_a_url_that_httpx_cannot_read_is_not_quoted(http, url):
    assert await http.failure(http.post(url)) == (httpx.RequestError, "malformed_url")


async def test_a4_a5_each_request_is_looked_up_and_one_private_answer_refuses_it(http):
    await http.post(URL)
    http.internet.dns[HOST] = [PUBLIC, "10.0.0.1"]
    assert await http.failure(http.post(SECRET_URL)) == (httpx.RequestError, "private")
    assert len(http.internet.requests) == 1


async def test_a5_the_url_alone_says_where_a_request_goes_and_its_body_where_it_ends(http):
    headers = {"Host": OTHER, "Content-Length": "1", "Transfer-Encoding": "chunked"}
    await http.post(URL, content=b"body", headers=headers, extensions={"target": b"/admin"})
    [request] = http.internet.requests
    assert (request.url, request.content, "transfer-encoding" in request.headers) == (URL, b"body", False)


async def test_a6_a_redirect_is_not_followed_and_no_cookie_is_kept(clock):
    headers = {"Location": f"https://{OTHER}/s3cret", "Set-Cookie": "user=alice", "Retry-After": "3"}
    async with Http(lambda request: httpx.Response(307, headers=headers, text="moved")) as http:
        assert await http.failure(http.post(SECRET_URL, follow_redirects=True)) == (httpx.HTTPStatusError, "redirect")
        response = await http.post(URL)
    assert (response.status_code, dict(response.headers), response.content) == (307, {"retry-after": "3"}, b"")
    assert [(each.url.host, "cookie" in each.headers) for each in http.internet.requests] == [(HOST, False)] * 2


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "CONNECT"])
async def test_only_post_is_sent(http, method):
    assert await http.failure(http.request(method, SECRET_URL)) == (httpx.RequestError, "method")
    assert not http.internet.requests


@pytest.mark.parametrize("value", ["s3cret\r\nHost: x", "s3creté", b"s3cret\xff", "s3cret "])
async def test_a_bad_header_is_refused_and_not_quoted(http, value):
    assert await http.failure(http.post(URL, headers={"X-Token": value})) == (httpx.RequestError, "invalid_header")


async def test_a_streamed_body_is_sent_whole_within_its_bounds(clock):
    async def stalling():
        yield b"a"
        await asyncio.sleep(1000)

    async with Http(payload_bytes=4) as http:
        async with http.stream("POST", URL, content=chunks(b"ab", b"cd")) as response:
            assert (response.status_code, await response.aread()) == (204, b"")
        for body in (b"abcde", chunks(b"ab", b"cde")):
            assert await http.failure(http.post(URL, content=body)) == (httpx.RequestError, "payload_too_large")
        assert await http.failure(http.post(URL, content=stalling())) == (httpx.TimeoutException, "timeout")
        with pytest.raises(TypeError, match="async iterator"):
            await http.post(URL, content=iter([b"a"]))
    assert [request.content for request in http.internet.requests] == [b"abcd"]


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [
        (Outcome.DNS_FAILED, httpx.ConnectError),
        (Outcome.CONNECT_FAILED, httpx.ConnectError),
        (Outcome.TLS_FAILED, httpx.ConnectError),
        (Outcome.BAD_RESPONSE, httpx.RemoteProtocolError),
        (Outcome.EGRESS_DENIED, httpx.RequestError),
    ],
)
async def test_a_failure_is_an_error_of_httpx(http, outcome, kind):
    async def fail(host, addresses):
        raise AttemptFailed(outcome)

    http.internet.connect = fail
    assert await http.failure(http.post(SECRET_URL)) == (kind, outcome)


@pytest.mark.parametrize(("status", "category"), [(404, "receiver_refused"), (503, "receiver_unavailable")])
async def test_a7_a_call_is_one_attempt(http, status, category):
    http.internet.respond = lambda request: httpx.Response(status)
    assert await http.failure(http.post(SECRET_URL)) == (httpx.HTTPStatusError, category)
    assert len(http.internet.requests) == 1


@pytest.mark.parametrize(("timeout", "seconds"), [(httpx.USE_CLIENT_DEFAULT, 15), (None, 15), (60, 15), (2, 2)])
async def test_a8_a_caller_can_only_shorten_the_deadline(clock, timeout, seconds):  # noqa: ASYNC109
    async with Http(hang) as http:
        assert await http.failure(http.post(SECRET_URL, timeout=timeout)) == (httpx.TimeoutException, "timeout")
    assert clock() == seconds


async def test_a7_four_go_at_once_and_a_long_line_loses_nothing(clock):
    async def slowly(request):
        await asyncio.sleep(10)
        return httpx.Response(204)

    async with Http(slowly) as http:
        responses = await asyncio.gather(*(http.post(f"https://{host}/") for host in [HOST, OTHER] * 6))
    assert ([response.status_code for response in responses], clock()) == ([204] * 12, 30)


async def test_a_host_that_hangs_holds_up_no_other_and_cancelled_calls_free_their_slots(clock):
    async with Http(hang) as http:
        calls = [asyncio.create_task(http.post(URL)) for _ in range(20)]
        await asyncio.sleep(1)
        assert ((await http.post(f"https://{OTHER}/")).status_code, clock()) == (204, 1)
        impatient = http.post(URL, timeout=httpx.Timeout(None, pool=2))
        assert (await http.failure(impatient), clock()) == ((httpx.TimeoutException, "timeout"), 3)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        http.internet.respond = lambda request: httpx.Response(204)
        assert ((await http.post(URL)).status_code, clock()) == (204, 3)


async def test_a9_nothing_logs_the_url(http, caplog):
    caplog.set_level("DEBUG")
    await http.post(SECRET_URL)
    assert caplog.messages == ["stage=delivery category=delivered task='' config='' attempts=1 status=204"]
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(204))) as plain:
        await plain.post(SECRET_URL)
    assert SECRET_URL in caplog.text


async def test_a_client_that_is_never_entered_follows_the_policy_file(tmp_path, monkeypatch, caplog):
    def allow(host):
        file.write_text(json.dumps({"partners": [{"host": host}]}))

    async def allowed():
        results = [await asyncio.gather(http.post(f"https://{host}/"), return_exceptions=True) for host in hosts]
        return [host for host, [result] in zip(hosts, results, strict=True) if isinstance(result, httpx.Response)]

    hosts = [HOST, OTHER]
    monkeypatch.setenv("NETPOLICY_FILE", str(file := tmp_path / "policy.json"))
    monkeypatch.setattr(current_policy, "POLL_SECONDS", 0)
    allow(HOST)
    http = GuardedHttpClient(network=FakeInternet({HOST: [PUBLIC], OTHER: [PUBLIC]}))
    allow(OTHER)
    assert await allowed() == [OTHER]
    file.write_text("{")
    assert (await allowed(), caplog.text.count("keeping policy")) == ([OTHER], 1)
    allow(HOST)
    assert await allowed() == [HOST]


async def test_a_closed_client_sends_nothing(http):
    await http.aclose()
    with pytest.raises(RuntimeError, match="closed"):
        await http.post(URL)
