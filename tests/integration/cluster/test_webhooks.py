"""Beside a real webhook that adds something to every container, the firewall's too."""

import asyncio
import json
import threading
from base64 import b64encode

import pytest

from netpolicy.cluster.api import wait_for
from netpolicy.render.layout import FIREWALL
from tests.integration.cluster.admitting import admitted, protected, refusal
from tests.lab import authority
from tests.lab.receiver import Receiver
from tests.unit.render.pod_cases import APP, BARE

ADDRESS = "35.200.9.10"
CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
VOLUMES = [{"name": "ca", "configMap": {"name": "ca"}}, {"name": "scratch", "emptyDir": {}}]
SPEC = BARE | {"volumes": VOLUMES}


def variables(*names):
    return {"env": [{"name": name, "value": "x"} for name in names]}


def mount(path, name="ca", **more):
    return {"volumeMounts": [{"name": name, "mountPath": path, **more}]}


HARMLESS = [
    variables("TZ"),
    variables("KUBERNETES_SERVICE_HOST", "KUBERNETES_PORT_443_TCP"),
    variables("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    variables("AWS_ROLE_ARN", "AZURE_CLIENT_ID"),
    variables("SSL_CERT_FILE") | mount("/etc/ssl/certs/ca-certificates.crt", subPath="ca.crt"),
    mount("/etc/pki/ca-trust/extracted"),
    mount("/usr/local/share/ca-certificates"),
]
HARMFUL = [
    *((variables(name), name) for name in ("LD_PRELOAD", "PATH", "GCONV_PATH")),
    *((mount(path), path) for path in ("/usr/sbin", "/etc/ld.so.preload", "/etc/ssl/certs/../../../usr/sbin")),
    (mount("/etc/ssl/certs", "scratch"), "/etc/ssl/certs"),
    ({"envFrom": [{"configMapRef": {"name": "ca"}}]}, "envFrom"),
]


async def mutate(request, writer):
    """Does what the pod's annotation asks: a list is init containers to put first, and a map goes into each."""
    review = json.loads(request.body)
    pod = review["request"]["object"]
    wish, spec = json.loads(pod["metadata"]["annotations"]["add"]), pod["spec"]
    if isinstance(wish, list):
        spec["initContainers"] = wish + spec["initContainers"]
    else:
        for container in (*spec.get("initContainers", []), *spec["containers"]):
            for key, entries in wish.items():
                container[key] = [each for each in container.get(key, []) if each not in entries] + entries
    patch = b64encode(json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode()).decode()
    response = {"uid": review["request"]["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
    body = json.dumps(review | {"request": None, "response": response}).encode()
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body) + body)


def asking(wish, reinvocation="Never"):
    return {"labels": {"webhook": reinvocation}, "annotations": {"add": json.dumps(wish)}}


@pytest.fixture(scope="module", autouse=True)
def _webhooks(cluster):
    """One that is called once, and one that is called again after injection's second pass."""
    webhooks = [
        {
            "name": f"{reinvocation.lower()}.webhook.example",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": reinvocation,
            "objectSelector": {"matchLabels": {"webhook": reinvocation}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "clientConfig": {
                "url": f"https://{ADDRESS}/",
                "caBundle": b64encode(authority.certificate().read_bytes()).decode(),
            },
        }
        for reinvocation in ("Never", "IfNeeded")
    ]
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    serving = Receiver(ADDRESS, reply=mutate).serving(ADDRESS)
    asyncio.run_coroutine_threadsafe(serving.__aenter__(), loop).result()
    cluster.request("POST", CONFIGURATIONS, {"metadata": {"name": "adding"}, "webhooks": webhooks})
    wait_for("webhooks", lambda: "env" in admitted(cluster, "default", BARE, **asking(HARMLESS[0]))["containers"][0])
    yield
    cluster.request("DELETE", f"{CONFIGURATIONS}/adding")
    asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # its connections end
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def has(container, wish):
    return all(entry in container.get(key, []) for key, entries in wish.items() for entry in entries)


@pytest.mark.parametrize("reinvocation", ["Never", "IfNeeded"])
@pytest.mark.parametrize("wish", HARMLESS)
def test_what_is_harmless_is_admitted(cluster, wish, reinvocation):
    for namespace, spec in (("simple", SPEC), ("validated", protected("validated", SPEC))):
        stored = admitted(cluster, namespace, spec, **asking(wish, reinvocation))
        assert has(stored["initContainers"][0], wish)
        assert has(stored["containers"][0], wish)


@pytest.mark.parametrize(("wish", "named"), HARMFUL)
def test_the_rest_is_taken_out_of_the_firewall_or_named(cluster, wish, named):
    stored = admitted(cluster, "simple", SPEC, **asking(wish))
    assert not has(stored["initContainers"][0], wish)
    assert has(stored["containers"][0], wish)
    for reason in (
        refusal(cluster, "simple", SPEC, **asking(wish, "IfNeeded")),
        refusal(cluster, "validated", protected("validated", SPEC), **asking(wish)),
    ):
        assert named in reason
        assert "If a webhook does that" in reason
        assert "netpolicy inject" not in reason


def test_a_webhooks_own_container_is_guarded_and_comes_after_the_firewall(cluster):
    metadata = asking([APP | {"name": "agent"}])
    firewall, agent = admitted(cluster, "simple", BARE, **metadata)["initContainers"]
    assert (firewall["name"], agent["securityContext"]["capabilities"]) == (FIREWALL, {"drop": ["ALL"]})
    reason = refusal(cluster, "validated", protected("validated", BARE), **metadata)
    assert "no webhook may put another before it" in reason
