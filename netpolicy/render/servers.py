"""The resolver and the gateway as Kubernetes objects, kept available through rollouts and node drains."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from netpolicy.core import ports
from netpolicy.render.archive import ARCHIVE, config_body
from netpolicy.render.guard import Facts, Guard
from netpolicy.render.haproxy import HEALTH_PATH, haproxy_files
from netpolicy.render.layout import (
    FOLDER,
    GATEWAY,
    NAME,
    RESOLVER,
    RULES_FILE,
    Manifest,
    labels,
    manifest,
    servers_namespace,
)
from netpolicy.render.nftables import gateway_rules
from netpolicy.render.pod import MOUNT, checksum, firewall_container, resources, unprivileged, with_pull_secrets
from netpolicy.render.server_options import Resources
from netpolicy.render.unbound import launcher, unbound_files

# Fails unless an upstream answers, so a wrong TLS name stops the rollout instead of causing an outage.
_REAL_LOOKUP = (
    "import sys, dns.message, dns.query\n"
    f"sys.exit(dns.query.udp(dns.message.make_query('.', 'SOA'), '127.0.0.1', 3, {ports.DNS}).rcode())"
)

WITHOUT_A_GAP: Manifest = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 2}}
IMAGE_ANNOTATION = f"{NAME}/image"  # as deployed, whatever a webhook makes of the pods' own

_PACKED = "packed"


def mounted_config(pod: Manifest) -> Manifest:
    """The part of a server's pod spec that names its ConfigMap."""
    source: Manifest = next((v["configMap"] for v in pod.get("volumes", []) if "configMap" in v), {"name": NAME})
    return source


@dataclass(frozen=True)
class ServerObjects:
    files: dict[str, str]
    config: Manifest
    deployment: Manifest
    budget: Manifest

    def __iter__(self) -> Iterator[Manifest]:
        return iter((self.config, self.deployment, self.budget))


class Server(NamedTuple):
    role: str
    files: Callable[[Guard], dict[str, str]]
    command: list[str]
    health: Manifest
    on_stop: str
    """Keeps serving until every node has dropped the pod from the Service."""
    startup: Manifest | None = None
    has_firewall: bool = False
    pod_security: Manifest | None = None

    def objects(self, guard: Guard) -> ServerObjects:
        facts, files, ours = guard.facts, self.files(guard), labels(self.role)
        namespace, image = servers_namespace(facts.namespace), facts.image
        # A new config has a new name. That rolls the pods, and leaves the old ones theirs until they are gone.
        name = f"{self.role}-{checksum(json.dumps(files))[:10]}"
        config = manifest("ConfigMap", name, namespace, immutable=True, **config_body(files))
        pod = with_pull_secrets(self._pod(facts, name, launcher(files)), facts.pull_secrets)
        template = {"metadata": {"labels": ours}, "spec": pod if "data" in config else _unpacking(pod, image)}
        selector = {"matchLabels": ours}
        spec = {
            "replicas": facts.servers.replicas,
            "selector": selector,
            "strategy": WITHOUT_A_GAP,
            "template": template,
        }
        deployment = manifest("Deployment", self.role, namespace, ours, spec=spec)
        deployment["metadata"]["annotations"] = {IMAGE_ANNOTATION: image}
        budget = {"maxUnavailable": 1, "selector": selector, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
        return ServerObjects(
            files, config, deployment, manifest("PodDisruptionBudget", self.role, namespace, ours, spec=budget)
        )

    def _pod(self, facts: Facts, config_map: str, launcher: list[str]) -> Manifest:
        container = {
            "name": self.role,
            "image": facts.image,
            "command": [*launcher, *self.command],
            "workingDir": FOLDER,
            "volumeMounts": [MOUNT],
            "securityContext": unprivileged(),
            "resources": server_resources(facts.servers.resources),
            # The delay gives the CNI time to let executors in before the Service sends them.
            "readinessProbe": {**self.health, "initialDelaySeconds": 3, "periodSeconds": 2, "timeoutSeconds": 3},
            "livenessProbe": {**self.health, "periodSeconds": 10, "timeoutSeconds": 5},
            "lifecycle": {"preStop": {"exec": {"command": ["/bin/sh", "-c", self.on_stop]}}},
        }
        if self.startup:
            container["startupProbe"] = {
                **self.startup,
                "periodSeconds": 2,
                "timeoutSeconds": 8,
                "failureThreshold": 30,
            }
        spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
        return {
            **({"initContainers": [firewall_container(facts.image)]} if self.has_firewall else {}),
            "containers": [container],
            "securityContext": self.pod_security or {},
            "volumes": [{"name": NAME, "configMap": {"name": config_map}}],
            "topologySpreadConstraints": [{**spread, "labelSelector": {"matchLabels": labels(self.role)}}],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 45,
            **facts.servers.placement,
        }


def server_resources(chosen: Resources) -> Manifest:
    """A server asks for all the memory that it may use, unless told otherwise."""
    memory = chosen.limits.get("memory") or chosen.requests.get("memory") or "256Mi"
    defaults = resources("50m", memory, cpu_limit="2")
    if "cpu" in chosen.requests:  # which may be above the default limit
        del defaults["limits"]["cpu"]
    return {key: defaults[key] | getattr(chosen, key) for key in defaults}


def _unpacking(pod: Manifest, image: str) -> Manifest:
    """The pod of a server whose config is an archive. It first unpacks that to where the plain files would be."""
    unpack = {
        "name": "unpack",
        "image": image,
        "command": ["python3", "-m", "tarfile", "--extract", f"/{_PACKED}/{ARCHIVE}", FOLDER],
        "volumeMounts": [{"name": _PACKED, "mountPath": f"/{_PACKED}"}, {"name": NAME, "mountPath": FOLDER}],
        "securityContext": unprivileged(),
        "resources": resources("10m", "64Mi"),
    }
    volumes = [{"name": NAME, "emptyDir": {}}, {"name": _PACKED, "configMap": mounted_config(pod)}]
    firewall = [each | {"resources": resources("10m", "256Mi")} for each in pod.get("initContainers", [])]  # long lists
    return pod | {"initContainers": [unpack, *firewall], "volumes": volumes}


SERVERS = {
    RESOLVER: Server(
        RESOLVER,
        lambda guard: unbound_files(guard.server_policy, guard.cluster_names),
        ["/usr/sbin/unbound", "-c", "unbound.conf"],
        health={"tcpSocket": {"port": ports.DNS}},
        on_stop="sleep 5",
        startup={"exec": {"command": ["python3", "-c", _REAL_LOOKUP]}},
        pod_security={"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": str(ports.DNS)}]},
    ),
    GATEWAY: Server(
        GATEWAY,
        lambda guard: haproxy_files(guard.server_policy) | {RULES_FILE: gateway_rules(guard.server_policy)},
        ["/usr/sbin/haproxy", "-db", "-f", "haproxy.cfg"],
        health={"httpGet": {"path": HEALTH_PATH, "port": ports.GATEWAY_HEALTH}},
        on_stop="sleep 5; kill -USR1 1; sleep 35",  # HAProxy ends sooner, once its last connection has
        has_firewall=True,
    ),
}
