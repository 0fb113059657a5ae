import re

import pytest

from netpolicy import PolicyError
from netpolicy.render.layers.capacity import KIB, MIB
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.manifests.servers import server_resources
from netpolicy.render.server_options import ServerOptions
from tests.lab import REPOSITORY
from tests.unit.cluster.fake import guard_of


def options(memory=None, **settings):
    return ServerOptions.parse({"resources": {"limits": {"memory": memory} if memory else {}}, **settings})


@pytest.mark.parametrize("mebibytes", [256, 300, 512, 1024, 1280, 4096, 65536])
def test_the_worst_case_fits_the_memory_that_is_set(mebibytes):
    capacity = options(f"{mebibytes}Mi").capacity
    assert capacity.memory <= mebibytes * MIB
    assert 100 <= capacity.connections_per_pod <= capacity.connections / 4


@pytest.mark.parametrize("memory", ["64Mi", "128Mi", "0.5Gi", "500M", "1G", 2**30])
def test_any_memory_alone_is_accepted(memory):
    assert options(memory).capacity.connections_per_pod >= 100


def test_the_gateways_memory_limit_follows_the_limits():
    def memory(role, **settings):
        return [each["memory"] for each in server_resources(options(**settings), role).values()]

    assert memory("resolver") == memory("gateway", connections_per_pod=50, connections=500) == ["256Mi", "256Mi"]
    assert memory("gateway") == ["256Mi", "1280Mi"]
    assert memory("gateway", connections_per_pod=2000) == ["256Mi", "2368Mi"]
    assert memory("gateway", memory="512Mi") == ["512Mi", "512Mi"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": "256Mi", "connections_per_pod": 1000}, "needs 1024Mi of memory; raise resources.limits.memory"),
        ({"memory": "256Mi", "connections": 50_000}, "connections at 50000, the gateway needs"),
        ({"connections_per_pod": 8000}, "leaves no room for other pods; raise connections"),
        ({"connections_per_pod": 0}, "connections_per_pod"),
        ({"queries_per_second": "many"}, "queries_per_second"),
    ],
)
def test_limits_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(PolicyError, match=message):
        options(**settings)


def test_the_manuals_table_is_true():
    manual = (REPOSITORY / "docs/operations.md").read_text()
    rows = re.findall(r"^\| (Not set|\d+[MG]i).*?\| ([\d,]+) \| ([\d,]+) \| (\d+) KiB", manual, re.MULTILINE)
    assert len(rows) == 4
    for memory, *figures in rows:
        found = options(None if memory == "Not set" else memory).capacity
        assert figures == [f"{found.connections_per_pod:,}", f"{found.connections:,}", str(found.buffer // KIB)]


@pytest.mark.parametrize(
    ("resources", "threads"),
    [({}, 2), ({"limits": {"cpu": "500m"}}, 1), ({"limits": {"cpu": 2.5}}, 3), ({"requests": {"cpu": 4}}, 4)],
)
def test_the_gateway_has_a_thread_for_each_cpu_that_it_may_use(resources, threads):
    files = manifests(guard_of(servers={"resources": resources})).servers["gateway"].files
    assert f"  nbthread {threads}\n" in files["haproxy.cfg"]
