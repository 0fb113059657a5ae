"""A stream outlives the gateway pod that carries it, for as long as the operator lets it."""

import time

import pytest

from tests.lab import pods
from tests.lab.node import get, kubectl
from tests.lab.stack import Stack
from tests.lab.streams import open_streams
from tests.lab.waiting import eventually

NAMESPACE, SERVERS = "streaming", "streaming-guard"
pytestmark = pytest.mark.long


def gateways():
    return get("pods", "-n", SERVERS, "-l", "app.kubernetes.io/component=gateway")["items"]


def test_ten_minutes_by_default_and_no_longer_than_drain_seconds(world, node):
    stack = Stack(NAMESPACE)
    stack.configure(servers={"replicas": 1})
    stack.up()
    with pods.running(NAMESPACE, pods.guarded(NAMESPACE)) as caller:
        with open_streams(world, caller):
            stack.configure(servers={"replicas": 1, "drain_seconds": 1})
            stack.up()
            time.sleep(600)
            assert len(gateways()) == 2
        eventually(lambda: len(gateways()) == 1, 30)

        with pytest.raises(AssertionError, match="curl: "), open_streams(world, caller):
            kubectl("delete", "pod", "-n", SERVERS, gateways()[0]["metadata"]["name"], "--timeout=60s")
    stack.destroy()
