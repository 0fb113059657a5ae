"""What `pulumi up` gives: an executor that reaches public receivers and nothing else."""

import json
from ipaddress import ip_address

import pytest

from netpolicy import Policy
from netpolicy.cluster.pod_state import container_state
from netpolicy.render.layout import FIREWALL
from tests.lab import pods
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.node import SERVICE_RANGES, get, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import CONTROL_PLANE, DECOYS, MODEL_API, OTHER_DNS, PUBLIC4, PUBLIC6


def test_up_ends_by_verifying(stack):
    assert "the guard holds" in stack.first_output
    assert "s3cret" not in stack.first_output


@pytest.mark.parametrize(("host", "address"), [("v4.partner.example", PUBLIC4), ("v6.partner.example", PUBLIC6)])
def test_n2_a_callback_arrives_by_way_of_the_gateway(world, executor, host, address):
    request = deliver(world, executor.addresses[":" in address], host)
    assert (request.server, request.sni, request.headers["host"]) == (address, host, host)
    assert request.client in [a for pod in pods.ready_pods("agents-guard", component="gateway") for a in pod.addresses]


def test_an_unmodified_client_reaches_a_model_api(world, executor):
    assert executor.curl("https://api.model.example/v1/chat") == "204"
    assert world.received("/v1/chat")[-1].server == MODEL_API


@pytest.mark.parametrize("name", DECOYS)
def test_n1_a_decoy_is_refused_at_every_door(world, executor, control, name):
    literal = f"[{DECOYS[name]}]" if ":" in DECOYS[name] else DECOYS[name]
    urls = [f"https://{literal}/", f"https://{name}.attacker.example/"]
    for url in urls:
        assert ask_agent(executor.addresses[0], url)["error"]["code"] == -32602
        assert executor.curl(url).startswith("curl: (7)")  # refused, where a timeout would be (28)
    assert world.decoy_packets() == {}
    assert [control.curl(url) for url in urls] == ["204", "204"]
    assert name in world.settled_decoy_packets()


def test_n1_the_cluster_and_the_node_are_refused(node, executor, control):
    service = get("service", "kubernetes")["spec"]["clusterIP"]
    targets = [(service, 443), (node.addresses[0], 6443), (node.addresses[1], 10250), (executor.addresses[0], 8080)]
    probes = [("connect", {"address": address, "port": port}) for address, port in [*targets, (PUBLIC4, 8443)]]
    assert set(control.probe(*probes)) == {"open"}
    assert set(executor.probe(*probes)) == {"ECONNREFUSED"}


def test_n3_only_the_controlled_resolver_answers(executor, control, deployed):
    def ask(server, name):
        return "lookup", {"server": server, "name": name, "kind": "A"}

    mixed = "mixed.attacker.example"
    assert len(control.probe(ask(OTHER_DNS, mixed))[0]["addresses"]) == 2
    answers = executor.probe(ask(OTHER_DNS, mixed), *(ask(server, mixed) for server in deployed["resolver"]))
    assert [answer["addresses"] for answer in answers] == [[], ["0.0.0.0"], ["0.0.0.0"]]
    assert "search" not in executor.host.file("/etc/resolv.conf").content_string


def test_the_servers_accept_executors_alone(executor, control, deployed):
    doors = [
        ("connect", {"address": a, "port": p}) for k, p in (("resolver", 53), ("gateway", 8443)) for a in deployed[k]
    ]
    assert set(executor.probe(*doors)) == {"open"}
    assert "open" not in control.probe(*doors)


def test_the_executor_cannot_change_the_rules(executor):
    assert executor.host.file("/proc/self/status").contains("CapBnd:.0000000000000000")
    assert "Operation not permitted" in executor.host.run("/usr/sbin/nft flush ruleset").stderr
    assert executor.host.run("touch /etc/netpolicy/policy.json").failed


def test_a_new_pod_leaks_nothing_from_its_first_instant(world, stack):
    urls = " ".join(f"https://{DECOYS[name]}/" for name in ("private", "metadata", "control-plane"))
    eager = {**pods.IDLE, "command": ["sh", "-c", f"for i in $(seq 20); do curl -s -m 2 {urls}; done; exit 0"]}
    for namespace, spec in (("agents", pods.guarded("agents", eager)), ("default", {"containers": [eager]})):
        assert world.decoy_packets() == {}
        with pods.created(namespace, spec | {"restartPolicy": "Never"}) as read:
            eventually(lambda: read()["status"]["phase"] == "Succeeded", pause=0.3)
    assert len(world.settled_decoy_packets()) == 3


def test_a_pod_whose_rules_do_not_load_does_not_start(stack):
    def write(rules):
        kubectl(
            "patch", "-n", "agents", "configmap/callback-guard", "-p", json.dumps({"data": {"firewall.nft": rules}})
        )

    genuine = get("configmap", "-n", "agents", "callback-guard")["data"]["firewall.nft"]
    write("table inet broken {")
    try:
        with pods.created("agents", pods.guarded("agents") | {"restartPolicy": "Never"}) as read:
            eventually(lambda: read()["status"]["phase"] == "Failed", pause=0.3)
            assert container_state(read(), FIREWALL)["terminated"]["exitCode"] == 1
            assert "waiting" in container_state(read(), "app")
    finally:
        write(genuine)


def test_the_clusters_own_addresses_are_denied_unlisted(executor, deployed):
    addresses = [CONTROL_PLANE, SERVICE_RANGES[0].partition("/")[0], executor.addresses[1]]
    assert [Policy().denial(ip_address(a)) for a in addresses] == [None, None, None]
    assert [Policy.parse(deployed).denial(ip_address(a)) for a in addresses] == ["control_plane", "cluster", "cluster"]


@pytest.mark.parametrize("role", ["resolver", "gateway"])
def test_a_server_is_redundant_and_unprivileged(stack, role):
    first, _ = pods.ready_pods("agents-guard", component=role)
    assert first.host.check_output("id -u") == "65532"
    assert "Read-only file system" in first.host.run("touch /tmp/x").stderr
    assert first.manifest["spec"]["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory"}
    assert kubectl("get", "pdb", "-n", "agents-guard", role, "-o=jsonpath={.status.disruptionsAllowed}") == "1"


def test_a_second_up_changes_nothing(stack):
    assert "unchanged" in stack.up("--expect-no-changes", "--refresh")
