"""Asking the client in the executor's own container for its verdicts. It resolves and dials nothing."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.core.policy import Policy
from netpolicy.render.layout import FOLDER, NAME, POLICY_FILE, Manifest
from netpolicy.verify.report import Check, Layer, Status, check
from netpolicy.verify.targets import forbidden_addresses, url_of

_FORMS = {
    "plain HTTP": "http://example.com/",
    "another port": "https://example.com:8443/",
    "credentials in the URL": "https://user:secret@example.com/",
    "encoded loopback": "https://0x7f000001/",
    "metadata name": "https://metadata.google.internal/",
}
FOLLOW_SECONDS = 120  # within which the kubelet brings a pod's copy of a ConfigMap up to date
_ASK = """import json, os, sys
try:
    from executor_client import CallbackRejected, check_url
    from netpolicy import Policy
    policy = Policy.from_environment()
except Exception as error:
    sys.exit(print(json.dumps({"error": str(error)})))
def verdict(url):
    try:
        check_url(url, policy)
    except CallbackRejected as error:
        return error.category
about = {"digest": policy.digest, "file": os.environ.get("NETPOLICY_FILE")}
print(json.dumps({**about, "verdicts": [verdict(url) for url in sys.argv[1:]]}))"""


def client_checks(cluster: Cluster, pod: Manifest, policy: Policy) -> Iterator[Check]:
    urls = _FORMS | {label: url_of(address) for address, label in forbidden_addresses(policy).items()}
    if not (reply := _when_up_to_date(cluster, pod, list(urls.values()), policy)):
        yield Check(Layer.CLIENT, "is installed", Status.SKIP, "no container of the pod has Python to ask")
        return
    yield check(Layer.CLIENT, "is installed", "error" not in reply, "yes", reply.get("error", ""))
    if "error" in reply:
        return
    wrong = f"it loads policy {reply['digest']}, not {policy.digest}"
    yield check(Layer.CLIENT, "has the deployed policy", reply["digest"] == policy.digest, policy.digest, wrong)
    allowed = [label for label, verdict in zip(urls, reply["verdicts"], strict=True) if not verdict]
    yield check(Layer.CLIENT, f"{len(urls)} forbidden URLs", not allowed, "denied", f"NOT DENIED: {', '.join(allowed)}")


def _when_up_to_date(cluster: Cluster, pod: Manifest, urls: list[str], policy: Policy) -> Manifest | None:
    """The reply of the container that has the client, once its copy of the ConfigMap has had time to arrive."""
    deadline, prompted = time.monotonic() + FOLLOW_SECONDS, False
    while True:
        reply = min(_ask(cluster, pod, urls), key=lambda reply: "error" in reply, default=None)
        mounted = reply and reply.get("file") == f"{FOLDER}/{POLICY_FILE}"
        if not reply or not mounted or reply["digest"] == policy.digest or time.monotonic() > deadline:
            return reply
        if not prompted:
            _prompt_the_kubelet(cluster, pod, policy)
        time.sleep(2 if prompted else 0.5)
        prompted = True


def _prompt_the_kubelet(cluster: Cluster, pod: Manifest, policy: Policy) -> None:
    """Any change to a pod makes it renew the pod's files at once. Without the right to make one, we wait."""
    with suppress(ClusterError):
        cluster.change(pod, {"metadata": {"annotations": {f"{NAME}/awaited": f"{policy.digest} {time.time():.0f}"}}})


def _ask(cluster: Cluster, pod: Manifest, urls: list[str]) -> Iterator[Manifest]:
    """One reply from each container that has a Python."""
    where = pod["metadata"]["namespace"], pod["metadata"]["name"]
    for container in pod["spec"]["containers"]:
        own = [word for word in container.get("command", [])[:1] if "python" in word]
        for python in (*own, "python3", "python"):
            channel = cluster.stream("exec", *where, container["name"], command=[python, "-c", _ASK, *urls])
            channel.run_forever(timeout=60)
            if (last := channel.read_stdout(timeout=0).strip().rpartition("\n")[2]).startswith("{"):
                yield json.loads(last)
                break
