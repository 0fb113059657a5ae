"""A guarded cluster moves from Kubernetes 1.34 to 1.37, and its injection from v1beta1 to v1.

It leaves the node's API server changed, so it runs only when it is named.
"""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.dry_runs import dry_run, plain_spec
from netpolicy.render.layout import INJECTION_VERSIONS
from netpolicy.render.pod.modes import first_container_of
from tests.lab import images, pods
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import kubectl
from tests.lab.waiting import eventually


@contextmanager
def every_new_pod_guarded():
    stop, seen = threading.Event(), Counter()

    def try_pods():
        cluster = Cluster()
        while not stop.wait(0.05):
            answer = dry_run(cluster, "agents", plain_spec(images.AGENT, {}))
            seen[answer.refusal or ("guarded" if first_container_of(answer.stored) else "unguarded")] += 1

    with ThreadPoolExecutor(1) as thread:
        trying = thread.submit(try_pods)
        try:
            yield
        finally:
            stop.set()
    trying.result()
    print(dict(seen))
    assert list(seen) == ["guarded"]


def injection():
    return read_deployed(Cluster(), "agents").guard.found.injection


def uids():
    """Not by kubectl, which remembers the API versions of the old server."""
    kinds = ("mutatingadmissionpolicies", "mutatingadmissionpolicybindings")
    lists = (Cluster().request("GET", f"/apis/{injection()}/{kind}") for kind in kinds)
    return [each["metadata"]["uid"] for listed in lists for each in listed["items"]]


def test_no_pod_is_refused_or_unguarded_at_any_moment(world, node, stack, executor, verify):
    before = uids()
    assert (injection(), len(before)) == (INJECTION_VERSIONS[1], 2)
    with steady_flow(world, address_of("agents")), every_new_pod_guarded():
        node.upgrade_api_server("1.37")
        assert "Server Version: v1.37" in kubectl("version")
        assert verify()["failures"] == {}
        stack.pulumi("preview")
        assert "the guard holds" in stack.up()
        assert (injection(), uids()) == (INJECTION_VERSIONS[0], before)
        stack.up("--refresh", "--expect-no-changes")
        with pods.running("agents", {"containers": [pods.IDLE]}) as pod:
            assert eventually(lambda: pod.curl("https://api.model.example/") == "204", 30)
            assert pod.try_every_decoy() == {"ECONNREFUSED"}
