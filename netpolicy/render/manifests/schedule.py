"""`netpolicy verify` as a CronJob, with the least rights that it needs.

The job and its ServiceAccount live in the servers' namespace, out of reach of whoever deploys into the guarded one.
Its libraries are in the guard's image. Its code comes from the deployment, in a ConfigMap, so that the version which
rendered the guard is always the one that verifies it.
"""

import base64
import hashlib
import io
import zipfile
from collections.abc import Iterable, Iterator
from importlib.resources import files

from netpolicy.render.admission.validation import admission_name
from netpolicy.render.facts import Options
from netpolicy.render.layout import NAME, VERIFY, Manifest, labels, manifest, servers_namespace
from netpolicy.render.manifests.roles import rule
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.pod.resources import resources
from netpolicy.render.pod.spec import with_pull_secrets

LIBRARIES = "/opt/verify"  # see the Containerfile
URL_KEY = "callback-url"  # in the Secret that has the job's name

_RBAC = "rbac.authorization.k8s.io"
_CODE, _ARCHIVE = "/code", "netpolicy.zip"
_RENDERERS = ("admission", "layers", "manifests", "pod", "workloads")
_PACKAGES = ("", "cluster/", "core/", "programs/", "verify/", "render/", *(f"render/{each}/" for each in _RENDERERS))
_MOST_SECONDS = 900


def roles(namespace: str) -> list[Manifest]:
    """All that `netpolicy verify` needs.

    Three more rights are optional: `list` on ServiceCIDRs for `--policy`, `list` on workloads so that notes name them,
    and `patch` on pods, which spares a minute's wait for a changed policy file.
    """
    name = admission_name(namespace, VERIFY)
    admission = [
        f"{verb}admission{noun}" for verb in ("validating", "mutating") for noun in ("policies", "policybindings")
    ]
    everywhere = [
        rule("", ["nodes", "pods"], ["list"]),  # is every address in the cluster denied?
        rule("", ["services"], ["get", "list"]),  # are the exceptions' Services as they were?
        rule("discovery.k8s.io", ["endpointslices"], ["list"]),
        rule("admissionregistration.k8s.io", admission, ["get"]),
    ]
    in_both = [
        rule("networking.k8s.io", ["networkpolicies"], ["get", "list"]),
        rule("", ["pods"], ["get", "create", "delete"]),  # the stand-in, the canary and a dry run
        rule("", ["pods/exec"], ["get", "create"]),  # the prober
    ]
    configs = rule("", ["configmaps"], ["get"])
    among_executors = [
        configs | {"resourceNames": [NAME]},
        *in_both,
        rule("", ["pods/ephemeralcontainers"], ["patch"]),
    ]
    return [
        manifest("ClusterRole", name, rules=everywhere),
        manifest("Role", name, namespace, rules=among_executors),
        manifest("Role", name, servers_namespace(namespace), rules=[configs, *in_both]),
    ]


def surroundings(namespace: str, api_ports: Iterable[int]) -> Iterator[Manifest]:
    """The job's account, rights and NetworkPolicy."""
    home = servers_namespace(namespace)
    yield manifest("ServiceAccount", VERIFY, home, automountServiceAccountToken=False)
    for role in roles(namespace):
        kind, metadata = role["kind"], role["metadata"]
        yield role
        yield manifest(
            f"{kind}Binding",
            metadata["name"],
            metadata.get("namespace"),
            roleRef={"apiGroup": _RBAC, "kind": kind, "name": metadata["name"]},
            subjects=[{"kind": "ServiceAccount", "name": VERIFY, "namespace": home}],
        )
    # By port alone: a managed API server's addresses change, and Cilium matches no ipBlock against them.
    egress = [{"ports": [{"protocol": "TCP", "port": port} for port in sorted(set(api_ports))]}]
    spec = {"podSelector": {"matchLabels": labels(VERIFY)}, "policyTypes": ["Egress"], "egress": egress}
    yield manifest("NetworkPolicy", VERIFY, home, spec=spec)


def is_the_jobs_own(policy: Manifest) -> bool:
    """Whether a NetworkPolicy of the servers' namespace does no more than let the job's pods out."""
    spec = policy["spec"]
    return spec.get("podSelector") == {"matchLabels": labels(VERIFY)} and not spec.get("ingress")


def code(namespace: str) -> Manifest:
    """A ConfigMap with an archive that Python imports from. The same code gives the same bytes and name."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for package in _PACKAGES:
            for file in sorted(files("netpolicy").joinpath(package).iterdir(), key=lambda file: file.name):
                if file.is_file():
                    entry = zipfile.ZipInfo(f"netpolicy/{package}{file.name}")
                    archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    name = f"{VERIFY}-{hashlib.sha256(packed.getvalue()).hexdigest()[:10]}"
    body = {_ARCHIVE: base64.b64encode(packed.getvalue()).decode()}
    return manifest("ConfigMap", name, servers_namespace(namespace), immutable=True, binaryData=body)


def cron_job(options: Options, schedule: str, code_name: str, url_variable: str) -> Manifest:
    container = {
        "name": VERIFY,
        "image": options.image,
        "command": ["python3", "-m", "netpolicy.verify.scheduled", options.namespace],
        "env": [
            {"name": "PYTHONPATH", "value": f"{_CODE}/{_ARCHIVE}:{LIBRARIES}"},
            {"name": url_variable, "valueFrom": {"secretKeyRef": {"name": VERIFY, "key": URL_KEY}}},
        ],
        "volumeMounts": [{"name": "code", "mountPath": _CODE, "readOnly": True}],
        "securityContext": unprivileged(),
        "resources": resources("50m", "512Mi"),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": "code", "configMap": {"name": code_name}}],
        "serviceAccountName": VERIFY,
        "automountServiceAccountToken": True,
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        **options.servers.placement,
    }
    drained = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    job = {
        "backoffLimit": 0,  # a failure is a finding
        "podFailurePolicy": {"rules": [drained]},
        "activeDeadlineSeconds": _MOST_SECONDS,
        "template": {"metadata": {"labels": labels(VERIFY)}, "spec": with_pull_secrets(pod, options.pull_secrets)},
    }
    spec = {
        "schedule": schedule,
        "concurrencyPolicy": "Forbid",
        "successfulJobsHistoryLimit": 1,
        "failedJobsHistoryLimit": 3,
        "jobTemplate": {"metadata": {"labels": labels(VERIFY)}, "spec": job},
    }
    return manifest("CronJob", VERIFY, servers_namespace(options.namespace), labels(VERIFY), spec=spec)
