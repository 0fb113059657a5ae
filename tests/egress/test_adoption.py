"""A running Helm release comes under the guard by the manual, gets a new image, and leaves. No request fails."""

import json

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import has_ended, why_stuck
from netpolicy.render.layout import PREDATES_LABEL
from netpolicy.render.pod.modes import first_container_of
from tests.lab import REPOSITORY, images, manual, pods, registry, tools
from tests.lab.cache import run
from tests.lab.cluster_services import start_redis
from tests.lab.command import netpolicy
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import get, guard_objects, kubectl
from tests.lab.stack import Stack
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, DECOYS

pytestmark = pytest.mark.long

NAMESPACE, SERVERS, CACHE = "shop", "shop-guard", "shop-cache"
KNOBS = {
    "replicas": 3,
    "resources": {"limits": {"memory": "300Mi"}},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "node_selector": {"kubernetes.io/os": "linux"},
    "priority_class": "guard",
}


def shown(*start):
    return manual.commands("docs/cluster.md#deploy", *start, namespace=NAMESPACE, image=images.GUARD)


def helm(verb):
    options = ("--namespace", NAMESPACE, "--create-namespace", "--wait", f"--set=redisHost=redis.{CACHE}")
    run(tools.helm(), verb, "shop", REPOSITORY / "tests/lab/chart", *options)


def firewalls():
    """By the name of each pod that has not ended: the image of its firewall, or None."""
    running = (pod for pod in Cluster().list("Pod", NAMESPACE) if not has_ended(pod))
    return {pod["metadata"]["name"]: (first_container_of(pod["spec"]) or {}).get("image") for pod in running}


def restart(until_all_have):
    [command] = shown("kubectl", "rollout", "restart")
    kubectl(*command)
    for workload in ("deployment/front", "statefulset/worker"):
        kubectl("rollout", "status", "-n", NAMESPACE, workload, "--timeout=240s")
    eventually(lambda: set(firewalls().values()) == {until_all_have}, pause=1)


def firewall_of_job(name):
    kubectl("wait", "-n", NAMESPACE, f"job/{name}", "--for=condition=Complete", "--timeout=120s")
    [pod] = Cluster().list("Pod", NAMESPACE, {"controller-uid": get("job", "-n", NAMESPACE, name)["metadata"]["uid"]})
    return first_container_of(pod["spec"])["image"]


def selected_pods():
    return get("networkpolicy", "-n", NAMESPACE, "callback-guard")["spec"]["podSelector"]


@pytest.fixture
def redis(node):
    yield start_redis(CACHE)
    kubectl("delete", "namespace", NAMESPACE, SERVERS, CACHE, "--wait=false", "--ignore-not-found")
    kubectl("delete", "priorityclass", "guard", "--ignore-not-found")


def survey_and_deploy(world, stack, verify):
    for command in shown("pulumi", "config"):
        stack.pulumi(*command)
    [command] = shown(".venv/bin/netpolicy", "survey")
    survey = json.loads(netpolicy(*command, "--seconds=3", "--json").stdout)
    assert survey["refused"] == {}
    assert {entry.get("service") or entry["host"] for entry in survey["exceptions"]} == {f"{CACHE}/redis", "localhost"}
    stack.pulumi("config", "set", "exceptions", json.dumps(survey["exceptions"]))
    stack.pulumi("config", "set", "callback_url", CALLBACK_URL)

    [front] = pods.ready_pods(NAMESPACE, name="front")
    assert "stay outside it until they are replaced" in stack.up()
    [(layer, problem)] = verify("--namespace", NAMESPACE)["failures"].items()
    assert layer == "networkpolicy: holds every pod"
    assert f"{front.name}, worker-0, worker-1." in problem
    # The control: an old pod still reaches what a new one will not.
    assert front.curl(f"https://{DECOYS['private']}/") == "204"
    assert list(world.settled_decoy_packets()) == ["private"]
    with pytest.raises(RuntimeError, match=PREDATES_LABEL):
        kubectl("run", "-n", NAMESPACE, "opting-out", f"--image={images.BARE}", f"--labels={PREDATES_LABEL}=true")


def come_under_the_guard(verify):
    restart(until_all_have=images.GUARD)
    report = verify("--namespace", NAMESPACE)
    assert (report["failures"], report["notes"]) == ({}, [])
    for pod in pods.ready_pods(NAMESPACE, name="front") + pods.ready_pods(NAMESPACE, name="worker")[:1]:
        assert pod.try_every_decoy() == {"ECONNREFUSED"}
    helm("upgrade")
    kubectl("create", "job", "-n", NAMESPACE, "now", "--from=cronjob/tick")
    assert firewall_of_job("migrate") == firewall_of_job("now") == images.GUARD


def move_to_a_private_image_and_turn_the_knobs(stack):
    with pods.created("default", {"containers": [pods.IDLE | {"image": registry.IMAGE}]}) as without_the_secret:
        assert "401 Unauthorized" in eventually(lambda: why_stuck(without_the_secret()), pause=0.5)
    login = (f"--docker-server={registry.ADDRESS}", f"--docker-username={registry.USER}")
    kubectl("create", "secret", "docker-registry", "-n", CACHE, "pull", *login, "--docker-password", registry.PASSWORD)
    kubectl("create", "priorityclass", "guard", "--value=1000")
    stack.pulumi("config", "set", "image", registry.IMAGE)
    stack.pulumi("config", "set", "--plaintext", "--path", "image_pull_secrets[0]", f"{CACHE}/pull")
    stack.pulumi("config", "set", "servers", json.dumps(KNOBS))
    assert "the guard holds" in stack.up()
    assert PREDATES_LABEL not in str(selected_pods())
    assert get("secret", "-n", CACHE, "pull")["data"][".dockerconfigjson"] not in stack.pulumi("stack", "export")
    for role in ("resolver", "gateway"):
        first, _, _ = (pod.manifest["spec"] for pod in pods.ready_pods(SERVERS, component=role))
        assert (first["priority"], first["nodeSelector"]) == (1000, KNOBS["node_selector"])
        assert KNOBS["tolerations"][0] in first["tolerations"]
        assert first["containers"][0]["resources"]["limits"]["memory"] == "300Mi"
    restart(until_all_have=registry.IMAGE)


def take_the_guard_off(stack):
    stack.pulumi("config", "set", "removing", "true")
    assert "is still needed by pod" in stack.up()
    restart(until_all_have=None)
    assert "nothing needs the guard any more" in stack.up()
    stack.destroy()
    assert guard_objects(NAMESPACE) == []


def test_a_helm_release_from_the_survey_to_the_guards_removal(world, redis, verify):
    helm("install")
    stack = Stack(NAMESPACE)
    with steady_flow(world, address_of(NAMESPACE, "front"), address_of(NAMESPACE, "worker"), pause=0.3):
        survey_and_deploy(world, stack, verify)
        come_under_the_guard(verify)
        with registry.private_registry(images.guard()):
            move_to_a_private_image_and_turn_the_knobs(stack)
            take_the_guard_off(stack)

    jobs = get("jobs", "-n", NAMESPACE)["items"]
    assert [job["metadata"]["name"] for job in jobs if job["status"].get("failed")] == []
    assert kubectl("get", "events", "-n", NAMESPACE, "--field-selector=reason=FailedCreate", "--output=name") == ""
    migrations, ticks = map(int, redis.host.check_output("redis-cli mget migrations ticks").split())
    assert migrations == 2
    assert ticks > 1
