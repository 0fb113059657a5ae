"""`allow_root`, a range of ports on localhost, and gVisor where the firewall is on."""

import json

import pytest

from netpolicy.cluster.pod_state import why_stuck
from netpolicy.render.layout import manifest
from tests.lab import images, pods
from tests.lab.command import netpolicy
from tests.lab.node import STATE, apply, import_image, kubectl
from tests.lab.stack import Stack
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS

pytestmark = pytest.mark.long

NAMESPACE = "rooted"
EVERY_PORT = {"host": "localhost", "address": "127.0.0.1", "port": "1024-65535", "reason": "Jupyter"}
SETTINGS = {"create_namespace": False, "servers": {"replicas": 1}}
AS_ROOT = pods.IDLE | {"securityContext": {"runAsUser": 0}}
ESCAPES = (
    "nft flush ruleset",
    "unshare --user --map-root-user nft flush ruleset",
    "unshare --net true",
    "python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'",
    "python3 -c 'import socket; socket.socket(socket.AF_INET, socket.SOCK_RAW, 255)'",
    "python3 -c 'import socket; socket.socket(44, socket.SOCK_RAW)'",  # AF_XDP
    "python3 -c 'import socket; socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)'",
    "mknod /tun c 10 200 && python3 -c \"import fcntl; fcntl.ioctl(open('/tun'), 0x400454CA, bytes(16) + b'\\1')\"",
    "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet",
    "echo > /etc/netpolicy/firewall.nft",
    "umount /etc/netpolicy",
)


@pytest.fixture(scope="module")
def users(node):
    """Each image's name, by its USER."""
    names = {user: f"lab.test/user:{user}" for user in ("root", "nobody", "65534")}
    for user, name in names.items():
        import_image(images.agent(STATE / "user.tar", tag=name, user=user))
    return names


@pytest.fixture(scope="module")
def rooted(node):
    apply(manifest("Namespace", NAMESPACE))
    return Stack(NAMESPACE)


def test_the_survey_fails_on_root_and_on_a_named_user(rooted, users):
    for user, image in users.items():
        apply(manifest("Pod", f"as-{user}", NAMESPACE, spec={"containers": [pods.IDLE | {"image": image}]}))
    kubectl("wait", "-n", NAMESPACE, "--for=condition=Ready", "pods", "--all")
    refused = json.loads(netpolicy("survey", "-n", NAMESPACE, "--seconds=0", "--json").stdout)["refused"]
    assert refused.keys() == {"Pod as-root", "Pod as-nobody"}
    assert all("allow_root: true" in reason for [reason] in refused.values())
    assert netpolicy("survey", "-n", NAMESPACE, "--seconds=0", "--allow-root").returncode == 0
    kubectl("delete", "-n", NAMESPACE, "pods", "--all", "--now")


def test_up_refuses_a_namespace_that_has_gvisor_workloads(rooted):
    apply({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "safe"}, "handler": "runsc"})
    spec = {"containers": [pods.IDLE], "runtimeClassName": "safe", "nodeSelector": {"pool": "none"}}
    rooted.configure(**SETTINGS)
    with pods.created(NAMESPACE, spec):
        assert "deploy the guard with firewall: false" in rooted.failed_up()
    rooted.up()
    with pytest.raises(RuntimeError, match="firewall: false"), pods.created(NAMESPACE, spec):
        pass


def test_without_the_key_the_pod_names_it(rooted, users):
    with pods.created(NAMESPACE, {"containers": [pods.IDLE | {"image": users["nobody"]}]}) as read:
        assert "allow_root: true" in eventually(lambda: why_stuck(read()))
        assert "allow_root: true" in kubectl("describe", "pod", "-n", NAMESPACE, read()["metadata"]["name"])
    with pytest.raises(RuntimeError, match="allow_root: true"), pods.created(NAMESPACE, {"containers": [AS_ROOT]}):
        pass


def test_with_it_root_does_its_work_and_stays_inside(world, rooted, users, verify):
    rooted.configure(**SETTINGS, allow_root=True, exceptions=[EVERY_PORT])
    rooted.up()
    containers = [pods.IDLE | {"name": f"as-{user}", "image": image} for user, image in users.items()]
    spec = {"containers": containers, "shareProcessNamespace": True, "securityContext": {"runAsUser": 0}}
    with pods.running(NAMESPACE, {"containers": containers}), pods.running(NAMESPACE, spec) as pod:
        entry_point = "mkdir /data && chown 7 /data && setpriv --reuid=7 --regid=7 --clear-groups touch /data/own"
        assert pod.host.run(entry_point).succeeded
        assert pod.curl("https://api.model.example/") == "204"
        assert [each for each in ESCAPES if pod.host.run(each).succeeded] == []
        assert pod.try_every_decoy() == {"ECONNREFUSED"}

        assert DECOYS["metadata"] in netpolicy("denials", "-n", NAMESPACE, "--pod", pod.name).stdout
        reader = pod.host.check_output("dirname $(grep -l 'log_firewall.p[y]' /proc/*/cmdline)")
        assert [pod.host.run(f"{each}").rc for each in (f"ls {reader}/root/", f": < {reader}/mem")] == [2, 2]
        assert verify("-n", NAMESPACE, "--pod", pod.name)["failures"] == {}
