"""A firewall container that fails is given its true cause."""

import pytest

from netpolicy.cluster.api import ClusterError
from netpolicy.cluster.pod_state import why_stuck
from netpolicy.render.layout import FIREWALL
from netpolicy.verify.node_trial import naming_the_cause


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        ("exec /bin/sh: exec format error\n", "the image is built for another processor"),
        ("Unable to initialize Netlink socket: Protocol not supported", "the firewall needs nodes whose kernel"),
    ],
)
def test_the_kernel_is_blamed_only_if_nft_ran(printed, cause):
    status = {"name": FIREWALL, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    status["lastState"] = {"terminated": {"exitCode": 1, "message": printed}}
    pod = {"metadata": {"name": "gateway"}, "status": {"initContainerStatuses": [status]}}
    with pytest.raises(ClusterError, match=f"{printed.strip()}; {cause}"), naming_the_cause():
        raise ClusterError(why_stuck(pod))
