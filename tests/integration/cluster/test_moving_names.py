"""Injection under a policy whose exceptions have no fixed address, and so give a pod no alias."""

from netpolicy import Policy
from netpolicy.cluster.api import wait_for
from netpolicy.render.layout import manifest
from netpolicy.render.manifests.objects import manifests
from tests.integration.cluster.admitting import INJECTION, admitted, refusal
from tests.unit.cluster.fake import guard_of
from tests.unit.render.pod_cases import BARE


def test_a_name_that_now_moves_loses_the_alias_that_it_had(cluster):
    database = {"host": "db.acme.example", "port": 5432, "cidrs": ["10.20.0.0/16"], "reason": "tasks"}
    guard = guard_of(Policy(exceptions=[database]), namespace="moving", injection=INJECTION)
    cluster.create(manifest("Namespace", "moving"))
    for each in manifests(guard).admission:
        cluster.create(each)

    def injected():
        return not refusal(cluster, "moving", BARE) and admitted(cluster, "moving", BARE)["dnsPolicy"] == "None"

    wait_for("injection", injected, 60)
    assert "hostAliases" not in admitted(cluster, "moving", BARE)
    patched = BARE | {"hostAliases": [{"ip": "10.20.0.5", "hostnames": ["db.acme.example", "mine"]}]}
    assert admitted(cluster, "moving", patched)["hostAliases"] == [{"ip": "10.20.0.5", "hostnames": ["mine"]}]
