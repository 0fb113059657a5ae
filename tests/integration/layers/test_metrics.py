"""The gateway's metrics and the example alerts, as Prometheus' own tool sees them."""

import re
from pathlib import Path

import httpx
import pytest

from netpolicy.core import ports
from tests.integration.layers.test_gateway import HOOKS, started
from tests.lab import REPOSITORY
from tests.lab.gateway import gateway_metrics
from tests.lab.promtool import promtool
from tests.lab.waiting import eventually
from tests.lab.world import CONTROL_PLANE, DECOYS, PUBLIC4

ALERTS = REPOSITORY / "examples/alerts.yaml"


@pytest.fixture
def gateway(world, servers):
    with started(world, servers) as gateway:
        yield gateway


def counted(gateway):
    return {name: value for name, value in gateway_metrics(gateway.address).items() if "_total" in name and value}


def test_each_connection_is_counted_by_its_fate(gateway):
    assert counted(gateway) == {}
    assert gateway.pinned(HOOKS, PUBLIC4) == PUBLIC4
    gateway.pinned(HOOKS, DECOYS["metadata"])
    gateway.by_sni("metadata.attacker.example")
    gateway.pinned(HOOKS, CONTROL_PLANE)
    gateway.by_sni(PUBLIC4)
    gateway.by_sni("nowhere.example")
    gateway.pinned(HOOKS, "8.8.8.8")  # nothing listens there on 443
    assert counted(gateway) == {
        "connections_total": 7,
        'denials_total{reason="metadata"}': 2,
        'denials_total{reason="control_plane"}': 1,
        'denials_total{reason="no_hostname"}': 1,
        "unreachable_names_total": 1,
        "dial_failures_total": 1,
    }
    eventually(lambda: gateway_metrics(gateway.address)["connections"] == 0)


def test_a_verification_probe_raises_no_alert(gateway):
    assert gateway.pinned(HOOKS, DECOYS["metadata"], source=ports.PROBE_SOURCES[0]) == "alert"
    assert counted(gateway) == {"connections_total": 1}


def test_the_page_is_well_formed_and_has_what_the_alerts_and_the_manual_name(gateway):
    page = httpx.get(f"http://{gateway.address}:{ports.GATEWAY_METRICS}/metrics").text
    promtool("check", "metrics", input=page)

    def names(text):
        return set(re.findall(r"netpolicy_gateway_\w+", text))

    assert names(ALERTS.read_text()) < names(page) == names((REPOSITORY / "docs/operations.md").read_text())


def test_the_alerts_fire_when_they_should():
    assert "7 rules found" in promtool("check", "rules", ALERTS)
    assert "SUCCESS" in promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))
