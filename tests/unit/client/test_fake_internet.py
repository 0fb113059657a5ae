"""What an application's own receiver does, as the client sees it."""

import httpx
import pytest

from executor_client import Outcome
from executor_client.testing import FakeInternet
from tests.unit.client.rig import HOST, PUBLIC, URL


async def deliver(rig, respond):
    rig.internet.respond = respond
    await rig.register()
    rig.publish("task", b"{}")
    await rig.settle()
    return rig.reports[-1].category, rig.reports[-1].attempts


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (httpx.ConnectError(URL), Outcome.CONNECT_FAILED),
        (ConnectionRefusedError(URL), Outcome.CONNECT_FAILED),
        (httpx.ReadTimeout(URL), Outcome.TIMEOUT),
        (httpx.RemoteProtocolError(URL), Outcome.BAD_RESPONSE),
        (ConnectionResetError(URL), Outcome.BAD_RESPONSE),
        (KeyError(URL), Outcome.RECEIVER_UNAVAILABLE),
    ],
)
async def test_a_receiver_that_raises_is_retried_like_a_real_one(rig, caplog, error, outcome):
    async def my_receiver(request):
        raise error

    assert await deliver(rig, my_receiver) == (outcome, 3)
    assert rig.internet.errors == [error] * 3
    assert ("raised KeyError" in caplog.text and "in my_receiver" in caplog.text) == isinstance(error, KeyError)
    assert HOST not in caplog.text


async def test_a_receiver_that_forgets_to_answer_is_told_so(rig, caplog):
    assert await deliver(rig, lambda request: None) == (Outcome.RECEIVER_UNAVAILABLE, 3)
    assert "must return an httpx.Response, not NoneType" in caplog.text


async def test_a_plain_function_will_do(rig):
    assert await deliver(rig, lambda request: httpx.Response(200, json={})) == (Outcome.DELIVERED, 1)


async def test_a_name_may_be_spelled_as_in_the_url():
    internet = FakeInternet({"Bücher.Example.com.": [PUBLIC]})
    assert list(map(str, await internet.lookup("xn--bcher-kva.example.com"))) == [PUBLIC]


def test_an_address_in_place_of_a_list_is_explained():
    with pytest.raises(TypeError, match="a list of addresses"):
        FakeInternet({HOST: PUBLIC})
