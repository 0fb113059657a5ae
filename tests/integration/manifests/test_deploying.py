"""The ways of docs/cluster.md without injection, with real Helm, Kustomize and kubectl.

The cluster has the guard's validating policies and no MutatingAdmissionPolicy. Its controllers make pods, which no
node runs.
"""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from netpolicy.cli.app import app
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.render.layout import FIREWALL, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.modes import first_container_of
from netpolicy.render.pod.resources import resources
from netpolicy.render.workloads.templates import pod_specs
from tests.lab import REPOSITORY, tools
from tests.lab.apiserver import running_api_server
from tests.lab.manual import block, blocks
from tests.lab.waiting import eventually
from tests.unit.cli.samples import APP, BARE, KINDS, POLICY, config_map, protected, workload
from tests.unit.cluster.fake import guard_of

[PIPE] = (line for line in block("docs/cluster.md#without-injection", "sh").splitlines() if " | " in line)
PLUGIN, UPGRADE = blocks("docs/cluster.md#helm", "sh")
WITH_HOOKS, SAVED, PATCH = (
    block(f"docs/cluster.md#{heading}", "sh") for heading in ("hooks-under-helm-3", "gitops", "a-patch-for-kustomize")
)
OWN_PROFILE = {"seccompProfile": {"type": "Localhost", "localhostProfile": "agent.json"}}
FROM_SETTINGS = {"valueFrom": {"configMapKeyRef": {"name": "settings", "key": "proxy"}}}
AWKWARD = {
    "securityContext": OWN_PROFILE,
    "dnsConfig": {"searches": ["corp.example"], "options": [{"name": "ndots", "value": "2"}]},
    "hostAliases": [
        {"ip": "10.0.0.5", "hostnames": ["primary"]},
        {"ip": "10.0.0.6", "hostnames": ["db.internal"]},
        {"ip": "10.0.0.7", "hostnames": ["mine"]},
    ],
    "imagePullSecrets": [{"name": "mine"}],
    "volumes": [{"name": "scratch", "emptyDir": {}}],
    "initContainers": [APP | {"name": "setup"}, APP | {"name": "migrate", "securityContext": OWN_PROFILE}],
    "containers": [
        APP | {"env": [{"name": name, **FROM_SETTINGS} for name in ("HTTPS_PROXY", "NO_PROXY", "https_proxy")]},
        APP
        | {
            "name": "sidecar",
            "env": [{"name": "PEER", "value": "peer"}, {"name": "NO_PROXY", "value": "$(PEER),mine"}],
            "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
            "securityContext": {"runAsUser": 1000, "capabilities": {"add": ["NET_BIND_SERVICE"]}},
        },
    ],
}


@pytest.fixture(scope="module")
def cluster():
    with running_api_server() as kubeconfig, pytest.MonkeyPatch.context() as environment:
        environment.setenv("KUBECONFIG", str(kubeconfig))
        manager = [tools.cluster_programs() / "bin/kube-controller-manager", f"--kubeconfig={kubeconfig}"]
        manager += ["--controllers=deployment,replicaset,job", "--leader-elect=false", "--secure-port=0"]
        with subprocess.Popen(manager, stderr=subprocess.DEVNULL) as process:
            try:
                yield Cluster()
            finally:
                process.kill()


def prepare(cluster, namespace):
    """With a guard that is not enforced yet."""
    guard = guard_of(POLICY, egress="proxy", pull_secrets=["registry"], namespace=namespace, enforced=False)
    cluster.create(manifest("Namespace", namespace))
    cluster.create(config_map(guard))


def enforce(cluster, namespace):
    guard = guard_of(POLICY, egress="proxy", pull_secrets=["registry"], namespace=namespace)
    for each in manifests(guard).executor_admission["pods"]:
        cluster.create(each)

    def refuses():
        try:
            admitted(cluster, BARE, namespace)
        except ClusterError as error:
            return FIREWALL in str(error)

    eventually(refuses)


@pytest.fixture(scope="module")
def agents(cluster):
    prepare(cluster, "agents")
    enforce(cluster, "agents")
    return cluster


def admitted(cluster, spec, namespace="agents"):
    return cluster.create(workload("Pod", spec, namespace=namespace), dry_run=True)["spec"]


def assert_as_protected(cluster, spec, original):
    """Admitted, and with the effect of `protect()`."""
    assert effect(admitted(cluster, spec)) == effect(admitted(cluster, protected(original)))


def effect(spec):
    """Without the order of lists in which it has no meaning, and with each container's own seccomp profile."""
    profile = spec["securityContext"].pop("seccompProfile", None)
    for container in spec["initContainers"] + spec["containers"]:
        container["securityContext"].setdefault("seccompProfile", profile)
        container["volumeMounts"].sort(key=str)
        variables = {}
        for variable in container.pop("env", ()):
            value = variable.get("value") or str(variable["valueFrom"])
            for name, earlier in variables.items():
                value = value.replace(f"$({name})", earlier)
            variables[variable["name"]] = value
        container["env"] = variables
    lists = {key: sorted(spec[key], key=str) for key in ("volumes", "hostAliases", "imagePullSecrets")}
    return spec | lists | {"restartPolicy": None}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else yaml.dump(content))


def while_jobs_succeed(cluster, namespace, action):
    """Reports for the missing kubelet."""
    with ThreadPoolExecutor() as pool:
        running = pool.submit(action)

        def has_ended():
            for pod in cluster.list("Pod", namespace, {"job-name": "migrate"}):
                cluster.change(pod, {"status": {"phase": "Succeeded"}}, "status")
            return running.done()

        eventually(has_ended, 300, pause=0.3)
        return running.result()


def guarded_pod(cluster, namespace, app):
    pods = (pod["spec"] for pod in cluster.list("Pod", namespace, {"app": app}))
    return next(filter(first_container_of, pods), None)


@pytest.mark.parametrize("major", [3, 4])
def test_helm_upgrades_a_release_that_was_installed_unguarded(agents, shell, major):
    cluster, namespace = agents, f"helm-{major}"
    hook = workload("Job", BARE, "migrate", annotations={"helm.sh/hook": "pre-install,pre-upgrade"})
    write(
        {
            "chart/Chart.yaml": {"apiVersion": "v2", "name": "agent", "version": "1.0.0"},
            "chart/templates/agent.yaml": workload("Deployment", AWKWARD, namespace="{{ .Release.Namespace }}"),
            "chart/templates/nightly.yaml": workload("CronJob", BARE, "nightly"),
            "chart/templates/migrate.yaml": hook,
            "chart/templates/settings.yaml": manifest("ConfigMap", "settings", data={"proxy": "on"}),
        }
    )
    Path("helm").symlink_to(tools.helm(major))
    Path("examples").symlink_to(REPOSITORY / "examples")
    prepare(cluster, namespace)
    shell(f"helm install my-agent ./chart --no-hooks --namespace {namespace}")
    eventually(lambda: list(cluster.list("Pod", namespace)))
    enforce(cluster, namespace)

    script = WITH_HOOKS if major == 3 else PLUGIN + UPGRADE
    while_jobs_succeed(cluster, namespace, lambda: shell(script.replace("agents", namespace)))
    assert guarded_pod(cluster, namespace, "migrate")
    assert_as_protected(cluster, eventually(lambda: guarded_pod(cluster, namespace, "agent")), AWKWARD)
    assert_as_protected(cluster, pod_specs(cluster.get("CronJob", "nightly", namespace))[0], BARE)
    assert cluster.get("ConfigMap", "settings", namespace)["data"] == {"proxy": "on"}

    write({"chart/templates/nightly.yaml": workload("CronJob", BARE | {"hostPID": True}, "nightly")})
    error = shell(UPGRADE.replace("agents", namespace), fails=True)
    assert ("CronJob nightly cannot be guarded" if major == 3 else 'plugin "netpolicy" exited with error') in error
    assert "hostPID" not in pod_specs(cluster.get("CronJob", "nightly", namespace))[0]


def test_kubectl_applies_every_kind(agents, shell):
    every_kind = [workload(kind, AWKWARD, kind.lower()) for kind in KINDS]
    write({"overlays/prod/all.yaml": yaml.dump_all(every_kind)})
    write({"overlays/prod/kustomization.yaml": {"resources": ["all.yaml"]}})
    shell(PIPE)
    for each in every_kind:
        each["metadata"]["namespace"] = "agents"
        assert_as_protected(agents, pod_specs(agents.counterpart(each))[0], AWKWARD)


def test_a_saved_guard_serves_without_the_cluster(agents, shell):
    write({"agent.yaml": workload("Pod", AWKWARD)})
    save, inject = SAVED.splitlines()
    shell(f"{save}\nKUBECONFIG=none {inject}")
    assert_as_protected(agents, yaml.safe_load(Path("guarded.yaml").read_text())["spec"], AWKWARD)


def test_a_namespace_without_a_guard_is_an_error(cluster, shell):
    assert "namespace default is not guarded" in shell("netpolicy inject -n default", "kind: Pod", fails=True)


@pytest.fixture
def patch(capsys):
    """In this process, since each start of the command takes a second."""

    def call(*arguments):
        app(["patch", *arguments], standalone_mode=False)
        return capsys.readouterr().out

    return call


def kustomized(shell, workloads, patches):
    write({"workloads.yaml": yaml.dump_all(workloads)})
    write({"kustomization.yaml": {"namespace": "agents", "resources": ["workloads.yaml"], "patches": patches}})
    specs = [pod_specs(each)[0] for each in yaml.safe_load_all(shell("kubectl kustomize ."))]
    assert len(specs) == len(workloads)
    return specs


@pytest.mark.parametrize("namespace", [{}, {"namespace": "base"}], ids=str)
def test_kustomize_applies_a_patch_from_the_file_to_every_kind(agents, shell, patch, namespace):
    every_kind = [workload(kind, AWKWARD, **namespace) for kind in KINDS]
    write({"workloads.yaml": yaml.dump_all(every_kind)})
    patches = [{"patch": patch(f"{kind}/agent", "--file=workloads.yaml")} for kind in KINDS]
    for spec in kustomized(shell, every_kind, patches):
        assert_as_protected(agents, spec, AWKWARD)


@pytest.mark.parametrize("namespace", [{}, {"namespace": "agents"}], ids=str)
def test_kustomize_applies_a_patch_from_names_as_its_comment_says(agents, shell, patch, namespace):
    spec = {
        "dnsConfig": AWKWARD["dnsConfig"],
        "containers": [APP | {"env": [{"name": "HTTPS_PROXY", **FROM_SETTINGS}], "securityContext": OWN_PROFILE}],
    }
    spec["containers"][0]["resources"] = resources("10m", "64Mi")  # which is what a name alone is taken to have
    write({"guard-patch.yaml": (printed := patch("cronjob/new", "--container=app"))})
    advice = yaml.safe_load("\n".join(line[2:] for line in printed.splitlines()[1:] if line.startswith("#")))
    [patched] = kustomized(shell, [workload("CronJob", spec, "new", **namespace)], advice["patches"])
    assert_as_protected(agents, patched, spec)


def test_a_patch_from_the_live_workload_fits_it_and_its_manifest(agents, shell, patch):
    live = agents.create(workload("StatefulSet", AWKWARD, "live", namespace="agents"))
    # Once the live workload has lost an alias, no patch from it can know that one.
    original = workload("StatefulSet", AWKWARD | {"hostAliases": AWKWARD["hostAliases"][::2]}, "live")
    for _ in ("unguarded", "guarded"):
        write({"guard-patch.yaml": patch("statefulset/live")})
        shell("kubectl patch -n agents statefulset/live --patch-file guard-patch.yaml")
        assert_as_protected(agents, pod_specs(agents.counterpart(live))[0], AWKWARD)
        [spec] = kustomized(shell, [original], [{"path": "guard-patch.yaml", "target": {"name": "live"}}])
        assert_as_protected(agents, spec, AWKWARD)
