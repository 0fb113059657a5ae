"""What the CronJob runs: `netpolicy verify --namespace NAMESPACE`, without the libraries of the command line."""

import os
import signal
import sys

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.core.errors import GuardError
from netpolicy.render.layout import NAME
from netpolicy.verify import CALLBACK_VARIABLE
from netpolicy.verify.pods import verify_cluster

_SECONDS_TO_GET_THROUGH = 30  # for a CNI to let a new pod out


def main(namespace: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))  # which removes the canary on the way out
    try:
        cluster = Cluster()
        wait_for("the API server", lambda: _answers(cluster, namespace), _SECONDS_TO_GET_THROUGH)
        report = verify_cluster(cluster, namespace, os.environ[CALLBACK_VARIABLE])
    except GuardError as error:
        print(f"netpolicy: {error}", file=sys.stderr)
        return 2
    print(*report.as_lines(), sep="\n")
    return 0 if report.ok else 1


def _answers(cluster: Cluster, namespace: str) -> bool:
    try:
        cluster.get("ConfigMap", NAME, namespace)
    except ClusterError as error:
        return error.status is not None
    return True


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
