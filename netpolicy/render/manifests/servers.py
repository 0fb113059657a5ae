"""The resolver and the gateway as Kubernetes objects, kept available through rollouts and node drains."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from netpolicy.core import ports
from netpolicy.render.facts import Options
from netpolicy.render.guard import Guard
from netpolicy.render.layers.capacity import MIB
from netpolicy.render.layers.haproxy import HEALTH_PATH, haproxy_files
from netpolicy.render.layers.nftables import gateway_rules
from netpolicy.render.layers.pod_limits import gateway_limits, resolver_limits
from netpolicy.render.layers.unbound import launcher, unbound_files
from netpolicy.render.layers.unbound_running import LOGGED_CONFIG, log_files, log_launcher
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
from netpolicy.render.manifests.archive import ARCHIVE, config_body
from netpolicy.render.pod.containers import MOUNT, unprivileged
from netpolicy.render.pod.modes import WITH_A_FIREWALL, mode_of
from netpolicy.render.pod.resources import resources
from netpolicy.render.pod.spec import with_pull_secrets
from netpolicy.render.server_options import CPU_LIMIT, ServerOptions
from netpolicy.render.text import checksum

# Fails unless an upstream answers, so a wrong TLS name stops the rollout instead of causing an outage.
_REAL_LOOKUP = (
    "import sys, dns.message, dns.query\n"
    f"sys.exit(dns.query.udp(dns.message.make_query('.', 'SOA'), '127.0.0.1', 3, {ports.DNS}).rcode())"
)

WITHOUT_A_GAP: Manifest = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 2}}
IMAGE_ANNOTATION = f"{NAME}/image"  # as deployed, whatever a webhook makes of the pods' own

_PACKED = "packed"
_LEAVING_SECONDS = 5  # a server goes on serving until every node has dropped it from the Service
_ENDING_SECONDS = 5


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
    rules: Callable[[Guard], str]
    command: list[str]
    health: Manifest
    drain: str = ""
    """A command after which it takes no new connection, and ends once its last one has."""
    startup: Manifest | None = None
    pod_security: Manifest | None = None
    metrics_port: int | None = None

    def objects(self, guard: Guard) -> ServerObjects:
        options, files, ours = guard.options, self.files(guard), labels(self.role)
        namespace, image = servers_namespace(options.namespace), options.image
        firewall = {}
        if mode_of(guard).has_firewalls:
            files[RULES_FILE] = self.rules(guard)
            firewall = {"initContainers": [WITH_A_FIREWALL.first_container(options)]}
        # A new config has a new name. That rolls the pods, and leaves the old ones theirs until they are gone.
        name = f"{self.role}-{checksum(json.dumps(files))[:10]}"
        config = manifest("ConfigMap", name, namespace, immutable=True, **config_body(files))
        pod = with_pull_secrets(
            firewall | self._pod(options, name, [*log_launcher(files), *launcher(files)]), options.pull_secrets
        )
        template = {"metadata": {"labels": ours}, "spec": pod if "data" in config else _unpacking(pod, image)}
        selector = {"matchLabels": ours}
        spec = {
            "replicas": options.servers.replicas,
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

    def _pod(self, options: Options, config_map: str, launcher: list[str]) -> Manifest:
        drain_seconds = options.servers.drain_seconds if self.drain else 0
        on_stop = f"sleep {_LEAVING_SECONDS}" + (f"; {self.drain}; sleep {drain_seconds}" if self.drain else "")
        container = {
            "name": self.role,
            "image": options.image,
            "command": [*launcher, *self.command],
            "workingDir": FOLDER,
            "volumeMounts": [MOUNT],
            "securityContext": unprivileged(),
            "resources": server_resources(options.servers, self.role),
            # The delay gives the CNI time to let executors in before the Service sends them.
            "readinessProbe": {**self.health, "initialDelaySeconds": 3, "periodSeconds": 2, "timeoutSeconds": 3},
            "livenessProbe": {**self.health, "periodSeconds": 10, "timeoutSeconds": 5},
            "lifecycle": {"preStop": {"exec": {"command": ["/bin/sh", "-c", on_stop]}}},
        }
        if self.metrics_port:
            container["ports"] = [{"name": "metrics", "containerPort": self.metrics_port, "protocol": "TCP"}]
        if self.startup:
            container["startupProbe"] = {
                **self.startup,
                "periodSeconds": 2,
                "timeoutSeconds": 8,
                "failureThreshold": 30,
            }
        return {
            "containers": [container],
            "securityContext": self.pod_security or {},
            "volumes": [{"name": NAME, "configMap": {"name": config_map}}],
            **_spread(self.role),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": _LEAVING_SECONDS + drain_seconds + _ENDING_SECONDS,
            **options.servers.placement,
        }


def _spread(role: str) -> Manifest:
    """Over nodes and zones. Only the pods of one rollout count, since the old ones are about to go.

    The zones are no second constraint: the scheduler would then spread over no node that lacks a zone.
    """
    siblings = {"labelSelector": {"matchLabels": labels(role)}, "matchLabelKeys": ["pod-template-hash"]}
    nodes = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", **siblings}
    zones = {"weight": 100, "podAffinityTerm": {"topologyKey": "topology.kubernetes.io/zone", **siblings}}
    return {
        "topologySpreadConstraints": [nodes],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [zones]}},
    }


def server_resources(options: ServerOptions, role: str) -> Manifest:
    """Unless told otherwise, a server asks for the memory of ordinary use. The gateway may take that of the worst."""
    chosen = options.resources
    defaults = resources("50m", chosen.memory or "256Mi", cpu_limit=CPU_LIMIT)
    if role == GATEWAY and not chosen.memory and options.capacity.memory > 256 * MIB:
        defaults["limits"]["memory"] = options.capacity.memory_quantity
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


def _resolver_files(guard: Guard) -> dict[str, str]:
    return unbound_files(guard.server_policy, guard.cluster_names) | log_files()


def _gateway_files(guard: Guard) -> dict[str, str]:
    return haproxy_files(guard.server_policy, guard.options.servers.capacity)


SERVERS = {
    RESOLVER: Server(
        RESOLVER,
        _resolver_files,
        lambda guard: resolver_limits(guard.options.servers.capacity),
        ["/usr/sbin/unbound", "-c", LOGGED_CONFIG],
        health={"tcpSocket": {"port": ports.DNS}},
        startup={"exec": {"command": ["python3", "-c", _REAL_LOOKUP]}},
        pod_security={"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": str(ports.DNS)}]},
    ),
    GATEWAY: Server(
        GATEWAY,
        _gateway_files,
        lambda guard: gateway_rules(guard.server_policy) + gateway_limits(guard.options.servers.capacity),
        ["/usr/sbin/haproxy", "-db", "-f", "haproxy.cfg"],
        health={"httpGet": {"path": HEALTH_PATH, "port": ports.GATEWAY_HEALTH}},
        drain="kill -USR1 1",
        metrics_port=ports.GATEWAY_METRICS,
    ),
}
