"""An API server with the admission policies of a few guards, and ways to ask it about a pod."""

from contextlib import contextmanager

from netpolicy import Policy
from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.render.layout import INJECTION_VERSIONS, manifest
from netpolicy.render.manifests import manifests
from netpolicy.render.pod import protect
from tests.lab import tools
from tests.lab.apiserver import running_api_server
from tests.unit.cluster.fake import guard_of

APP = {"name": "app", "image": "agent:1"}
BARE = {"containers": [APP]}


def _proxied(*exceptions):
    listed = [{"host": host, "address": address, "port": 5432, "reason": "x"} for host, address in exceptions]
    return Policy(proxy={"address": "10.9.0.1", "port": 3128}, exceptions=listed)


def _injecting(namespace, intent=None, **facts):
    return guard_of(intent, namespace=namespace, injection=INJECTION_VERSIONS[1], **facts)


# By namespace. In `default` there is none.
GUARDS = {
    guard.facts.namespace: guard
    for guard in (
        _injecting("simple", earlier_images=["guard:0"]),
        _injecting(
            "proxied",
            _proxied(("db.internal", "10.0.0.5"), ("db", "10.0.0.5"), ("db", "fd00::5"), ("cache", "10.0.0.6")),
            egress="proxy",
            pull_secrets=["registry", 'it\'s-"odd"'],
        ),
        _injecting(
            "large", _proxied(*((f"db{n}.internal", f"10.0.0.{n // 4 + 1}") for n in range(400))), egress="proxy"
        ),
        _injecting("staged", enforced=False),
        guard_of(namespace="validated"),
    )
}


@contextmanager
def admitting_cluster():
    with running_api_server("1.34", "--allow-privileged", *tools.SERVE_INJECTION) as kubeconfig:
        cluster = Cluster(str(kubeconfig))
        for namespace in GUARDS:
            cluster.create(manifest("Namespace", namespace))
        for namespace in ("staged", "large", "proxied", "simple", "validated"):
            for each in manifests(GUARDS[namespace]).admission:
                cluster.create(each)
        # Each kind of policy is loaded in the order of creation, so these two come last.
        wait_for("validation", lambda: refusal(cluster, "validated", BARE), 60)
        wait_for("injection", lambda: not refusal(cluster, "simple", BARE), 60)
        yield cluster


def protected(namespace, spec):
    guard = GUARDS[namespace]
    return protect(spec, guard.policy, guard.facts.image, "", guard.facts.pull_secrets)


def pod(namespace, spec, **metadata):
    return manifest("Pod", "", spec=spec) | {"metadata": {"name": "pod", "namespace": namespace, **metadata}}


def admitted(cluster, namespace, spec, **metadata):
    """The spec as it would be stored."""
    return cluster.create(pod(namespace, spec, **metadata), dry_run=True)["spec"]


def refusal(cluster, namespace, spec, **metadata):
    try:
        admitted(cluster, namespace, spec, **metadata)
    except ClusterError as error:
        return str(error)
    return ""
