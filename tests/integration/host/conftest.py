"""`netpolicy run`, on a host with Debian's own nft, Unbound, HAProxy and pasta."""

from dataclasses import replace
from functools import partial

import pytest

from tests.lab.host import ORDINARY, ROOT, processes_of_the_guard, running_host
from tests.lab.waiting import eventually
from tests.lab.world import CONTROL_PLANE, running_world


@pytest.fixture(scope="module")
def world():
    with running_world() as world:
        yield world


@pytest.fixture(scope="module")
def _host(world):
    with running_host() as host:
        yield host


@pytest.fixture
def host(_host):
    """As an ordinary user. Every test ends by showing that no process is left behind."""
    yield _host
    eventually(lambda: not processes_of_the_guard(), 10)


@pytest.fixture(params=[ORDINARY, ROOT], ids=["ordinary", "root"])
def anyone(host, request):
    return replace(host, user=request.param)


@pytest.fixture
def policy(host):
    return partial(host.policy, deny_cidrs=[CONTROL_PLANE])
