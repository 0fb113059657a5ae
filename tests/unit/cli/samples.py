"""A guard, and workloads of every kind for it."""

from copy import deepcopy

from netpolicy import Policy
from netpolicy.render.layout import NAME, manifest
from netpolicy.render.manifests.pod_config import pod_files
from netpolicy.render.pod.spec import protect
from tests.unit.cluster.fake import guard_of

POLICY = Policy(
    proxy={"address": "10.9.0.1", "port": 3128},
    exceptions=[{"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": "tasks"}],
)
GUARD = guard_of(POLICY, egress="proxy", pull_secrets=["registry"])
APP = {"name": "app", "image": "agent:1"}
BARE = {"containers": [APP]}
KINDS = {
    **dict.fromkeys(("Pod", "PodTemplate", "ReplicationController"), "v1"),
    **dict.fromkeys(("ReplicaSet", "Deployment", "StatefulSet", "DaemonSet"), "apps/v1"),
    **dict.fromkeys(("Job", "CronJob"), "batch/v1"),
}


def config_map(guard):
    return manifest("ConfigMap", NAME, guard.options.namespace, data=pod_files(guard))


def protected(spec, guard=GUARD):
    return protect(spec, guard)


def workload(kind, spec, name="agent", **metadata):
    """One that an API server takes."""
    labels, spec = {"app": name}, deepcopy(spec)
    template = {"metadata": {"labels": labels}, "spec": spec}
    job = {"template": template | {"spec": spec | {"restartPolicy": "Never"}}}
    body = {
        "Pod": {"spec": spec},
        "PodTemplate": {"template": template},
        "ReplicationController": {"spec": {"template": template}},
        "Job": {"spec": job},
        "CronJob": {"spec": {"schedule": "0 3 * * *", "jobTemplate": {"spec": job}}},
    }.get(kind, {"spec": {"selector": {"matchLabels": labels}, "template": template}})
    return {"apiVersion": KINDS[kind], "kind": kind, "metadata": {"name": name, **metadata}, **body}
