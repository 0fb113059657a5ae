"""`netpolicy survey` on a namespace that has no guard, with real connections and exactly the manual's rights."""

import json
import os
from pathlib import Path

import pytest
import yaml

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import container_state, is_ready
from tests.lab import images, manual
from tests.lab.cluster_services import REDIS, start_cluster_dns
from tests.lab.command import netpolicy
from tests.lab.node import apply, get, import_image, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import PUBLIC4, PUBLIC6

pytestmark = pytest.mark.long

NAMESPACE, CACHE = "surveyed", "surveyed-cache"
ROLES = ("netpolicy-survey-cluster", "netpolicy-survey-namespace")
SIDECAR = """import socket
server = socket.create_server(("127.0.0.1", 9090))
while True:
    with server.accept()[0] as client:
        client.recv(1)
"""
# It is ready only once it has made every connection, and makes them anew at each probe, so any sample shows them all.
APP = f"""import socket, time
def connect(*to):
    while True:
        try:
            return socket.create_connection(to, 5)
        except OSError:
            time.sleep(0.2)
statsd = socket.socket(type=socket.SOCK_DGRAM)
statsd.connect(("127.0.0.1", 8125))
server = None
while True:
    held = [connect(*to) for to in [
        ("redis-0.peers.{CACHE}", 6379), ("kubernetes.default", 443), ("{PUBLIC6}", 443), ("::ffff:{PUBLIC4}", 8443),
    ]]
    with connect("redis.{CACHE}", 6379) as short:
        short.sendall(b"PING\\r\\n")
        assert short.recv(9) == b"+PONG\\r\\n"
    connect("127.0.0.1", 9090).close()
    server = server or socket.create_server(("::", 8080), family=socket.AF_INET6, dualstack_ipv6=True)
    inbound = server.accept()
"""


def an_object(kind, name, spec, namespace=NAMESPACE, version="v1", **metadata):
    metadata |= {"name": name, "namespace": namespace}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def pod_spec(*containers, **more):
    return {"containers": containers, "terminationGracePeriodSeconds": 0, **more}


def container(name, image, *command, **more):
    return {"name": name, "image": image, "command": command, **more}


def objects():
    redis, agent = {"app": "redis"}, {"app": "agent"}
    service = {"selector": redis, "ports": [{"port": 6379}]}
    yield an_object("Service", "redis", service, CACHE)
    yield an_object("Service", "peers", service | {"clusterIP": "None"}, CACHE)
    yield an_object("Pod", "redis-0", pod_spec(REDIS, hostname="redis-0", subdomain="peers"), CACHE, labels=redis)

    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 2}
    spec = pod_spec(
        container("shell-less", images.BARE),
        container("app", images.GUARD, "python3", "-c", APP, readinessProbe=probe),
        container("sidecar", images.GUARD, "python3", "-c", SIDECAR),
    )
    deployment = {"selector": {"matchLabels": agent}, "template": {"metadata": {"labels": agent}, "spec": spec}}
    yield an_object("Deployment", "agent", deployment, version="apps/v1")

    yield an_object("Pod", "root", pod_spec(container("app", "lab.test/base:1", "sleep", "infinity")))
    backup = container("backup", images.BARE, securityContext={"privileged": True})
    job = {"spec": {"template": {"spec": pod_spec(backup, restartPolicy="Never")}}}
    cron_job = {"schedule": "0 0 * * *", "suspend": True, "jobTemplate": job}
    yield an_object("CronJob", "backup", cron_job, version="batch/v1")


def ready_pods(namespace, count):
    def all_ready():
        pods = list(Cluster().list("Pod", namespace))
        return len(pods) == count and all(map(is_ready, pods)) and pods

    return eventually(all_ready, pause=0.5)


@pytest.fixture(scope="module")
def survey(node, tmp_path_factory):
    """Runs the command as an account that has the manual's roles, and nothing else."""
    start_cluster_dns()
    import_image(images._base())
    try:
        for namespace in (NAMESPACE, CACHE):
            kubectl("create", "namespace", namespace)
            eventually(lambda name=namespace: get("serviceaccounts", "-n", name)["items"])
        apply({"apiVersion": "v1", "kind": "List", "items": list(objects())})
        roles = manual.block("docs/cluster.md#its-rights", "yml")
        kubectl("apply", "--filename=-", input=roles)
        kubectl("create", "serviceaccount", "surveyor", "-n", CACHE)
        account = f"--serviceaccount={CACHE}:surveyor"
        kubectl("create", "clusterrolebinding", ROLES[0], f"--clusterrole={ROLES[0]}", account)
        for namespace in (NAMESPACE, CACHE):
            kubectl("create", "rolebinding", ROLES[1], f"--clusterrole={ROLES[1]}", account, "-n", namespace)
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {"token": kubectl("create", "token", "surveyor", "-n", CACHE).strip()}
        kubeconfig = tmp_path_factory.mktemp("survey") / "kubeconfig"
        kubeconfig.write_text(json.dumps(config))
        ready_pods(NAMESPACE, 2)

        def survey(namespace, *options):
            done = netpolicy("survey", "--json", "--kubeconfig", kubeconfig, "-n", namespace, "--seconds", 1, *options)
            assert done.stdout, done.stderr
            report = json.loads(done.stdout)
            assert done.returncode == (0 if report["ok"] else 1)
            return report

        yield survey
    finally:
        kubectl("delete", "namespace", NAMESPACE, CACHE, "--wait=false", "--ignore-not-found")
        kubectl("delete", "clusterrole,clusterrolebinding", *ROLES, "--ignore-not-found")


def test_as_the_manual_shows_it(survey, tmp_path):
    (tmp_path / "policy.yaml").write_text("{}")
    done = manual.follow("docs/cluster.md#the-survey", {"agents": NAMESPACE, "300": 1}, cwd=tmp_path)
    assert (done.returncode, f'"service": "{CACHE}/redis"' in done.stdout) == (1, True), done.stderr


def test_it_finds_what_would_break_and_the_exceptions_open_what_they_can(survey, tmp_path):
    before = ready_pods(NAMESPACE, 2)
    report = survey(NAMESPACE)
    assert [pod["spec"] for pod in ready_pods(NAMESPACE, 2)] == [pod["spec"] for pod in before]
    assert (report["watched"], report["not_running"]) == (["Deployment agent", "Pod root"], ["CronJob backup"])
    assert list(report["refused"]) == ["CronJob backup", "Pod root"]
    assert "privileged" in report["refused"]["CronJob backup"][0]
    assert "USER is root" in report["refused"]["Pod root"][0]
    assert report["public_https"] == {PUBLIC6: ["Deployment agent"]}
    assert [(entry.get("service") or entry["host"], entry["port"]) for entry in report["exceptions"]] == [
        (f"{CACHE}/redis", 6379),
        (f"address-{PUBLIC4.replace('.', '-')}.internal", 8443),
        (f"peers.{CACHE}.svc.cluster.local", 6379),
        (f"redis-0.peers.{CACHE}.svc.cluster.local", 6379),
        ("localhost", 9090),
    ]

    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"exceptions": report["exceptions"]}))
    again = survey(NAMESPACE, "--policy", policy)
    assert again["exceptions"] == []
    assert [denial["destination"] for denial in again["denied"]] == [
        "Service default/kubernetes (TCP 34.118.224.1:443)",
        "the pod itself (UDP 127.0.0.1:8125)",
    ]


def test_inbound_connections_break_nothing_and_a_pod_without_a_shell_needs_an_image(survey):
    report = survey(CACHE)
    assert (report["ok"], report["watched"]) == (True, ["Pod redis-0"])

    apply(an_object("Pod", "bare", pod_spec(container("app", images.BARE)), CACHE))
    ready_pods(CACHE, 2)
    assert survey(CACHE)["not_watched"] == {"Pod bare": "it has no shell; give --image"}
    report = survey(CACHE, "--image", images.GUARD)
    assert (report["ok"], report["watched"]) == (True, ["Pod bare", "Pod redis-0"])
    assert [note for note in report["notes"] if "runAsUser" in note] == []  # a trial pod has shown that it starts

    [added] = get("pod", "bare", "-n", CACHE)["spec"]["ephemeralContainers"]
    assert added["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    eventually(lambda: "terminated" in container_state(get("pod", "bare", "-n", CACHE), added["name"]), 60, 0.5)
    assert get("pod", "bare", "-n", CACHE)["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_missing_right_is_named(survey):
    with pytest.raises(AssertionError, match='cannot list resource "deployments"'):
        survey("default")
