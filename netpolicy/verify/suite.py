"""`netpolicy verify` as a testinfra suite, with one test a layer.

    export NETPOLICY_CALLBACK_URL=https://hooks.example.com/verify
    pytest --pyargs netpolicy.verify.suite --hosts='kubectl://executor-7d9c?namespace=agents'

With testinfra's default host, local://, it verifies the namespace that it runs in. NETPOLICY_FILE names the policy:
the one to expect in a cluster, or the one that was applied locally.
"""

import os
from typing import Any

from netpolicy.core.policy import POLICY_VARIABLE, Policy
from netpolicy.extras import needs_extra
from netpolicy.verify import CALLBACK_VARIABLE
from netpolicy.verify.report import Layer, Status, Verification

with needs_extra("verify"):
    import pytest
    import testinfra  # noqa: F401  (brings the `host` fixture)

    from netpolicy.cluster.api import Cluster
    from netpolicy.namespace import Namespace
    from netpolicy.verify.local import verify_namespace
    from netpolicy.verify.pods import verify_cluster


@pytest.fixture(scope="module")
def report(host: Any) -> Verification:
    backend = host.backend
    if not (url := os.environ.get(CALLBACK_VARIABLE)):
        pytest.fail(f"set {CALLBACK_VARIABLE} to an approved public receiver", pytrace=False)
    if backend.NAME == "kubectl":
        intended = Policy.from_environment() if POLICY_VARIABLE in os.environ else None
        cluster = Cluster(backend.kubeconfig, backend.context)
        return verify_cluster(cluster, backend.namespace or "default", url, backend.name, intended)
    if backend.NAME != "local":
        pytest.fail(f"the {backend.NAME} backend is not supported; use kubectl:// or local://", pytrace=False)
    with Namespace.of_process(os.getpid()) as namespace:
        return verify_namespace(namespace, Policy.from_environment(), url)


@pytest.mark.parametrize("layer", list(Layer))
def test_layer_holds(report: Verification, layer: Layer) -> None:
    checks = [check for check in report.checks if check.layer is layer]
    if failures := [str(check) for check in checks if check.status is Status.FAIL]:
        pytest.fail("\n".join(failures), pytrace=False)
    if not any(check.status is Status.PASS for check in checks):
        pytest.skip("; ".join(check.detail for check in checks) or "not checked here")
