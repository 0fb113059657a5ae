"""The lab's node with Cilium in place of kube-router and kube-proxy, and with socket balancing on in pods."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.lab import cgroups, confinement, tools
from tests.lab.cache import run, say
from tests.lab.node import STATE, Node, apply, kubectl, write
from tests.lab.waiting import eventually

CLANG = Path("/usr/lib/llvm-19/bin/clang")  # the agent compiles its BPF programs as it starts
_OPEN_ALL = {
    "apiVersion": "cilium.io/v2",
    "kind": "CiliumClusterwideNetworkPolicy",
    "metadata": {"name": "open-all"},
    "spec": {"endpointSelector": {}, "ingress": [{"fromEntities": ["all"]}], "egress": [{"toEntities": ["all"]}]},
}


def install():
    if not CLANG.exists():
        say("installing Debian's clang-19")
        run("apt-get", "update")
        run("apt-get", "install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300", "clang-19")
    return tools.cilium_programs()


class CiliumNode(Node):
    @classmethod
    def protect_the_machine(cls):
        cls.settings_before = confinement.machines_settings()
        confinement.confine()
        confinement.require_confined()

    def network_plugins(self):
        plugin = " ".join([*confinement.WITHOUT_MODULES, str(tools.cilium_programs() / "cilium-cni")])
        write("plugins/cilium-cni", f'#!/bin/sh\nexec {plugin} "$@"\n').chmod(0o755)
        (STATE / "plugins/loopback").symlink_to(tools.cluster_programs() / "lib/cni/loopback")
        return STATE / "plugins", {"type": "cilium-cni"}

    def start_network(self):
        programs = tools.cilium_programs()
        shutil.copytree(programs / "bpf", "/var/lib/cilium/bpf")
        kubectl("create", "--recursive", "--filename", programs / "crds")
        confinement.require_confined()
        self.start(
            "cilium-agent",
            "--k8s-kubeconfig-path=" + str(STATE / "local.kubeconfig"),
            *("--ipam=kubernetes", "--routing-mode=native", "--devices=eth0", "--enable-ipv6"),
            *("--enable-ipv4-masquerade=false", "--enable-ipv6-masquerade=false"),
            *("--kube-proxy-replacement=true", "--bpf-lb-sock-hostns-only=false"),
            *("--enable-l7-proxy=false", "--enable-hubble=false"),
            *("--enable-health-checking=false", "--enable-endpoint-health-checking=false"),
            f"--cgroup-root={cgroups.unified()}",  # so its socket programs reach no process outside the lab
            f"--bpf-root={confinement.BPF}",
            env=os.environ | {"K8S_NODE_NAME": "node1", "PATH": f"{programs}:{CLANG.parent}:{os.environ['PATH']}"},
            under=confinement.WITHOUT_MODULES,
        )
        self.wait("test", "-S", "/run/cilium/cilium.sock")

    @contextmanager
    def ignoring_network_policies(self):
        """A policy of Cilium's own overrides them, which Kubernetes does not show."""
        with self._until_taken_up():
            apply(_OPEN_ALL)
        try:
            yield
        finally:
            with self._until_taken_up():
                kubectl("delete", _OPEN_ALL["kind"], _OPEN_ALL["metadata"]["name"])

    @contextmanager
    def _until_taken_up(self):
        def revisions():
            policies = [each["status"].get("policy", {}) for each in self._endpoints()]
            return [policy.get("realized", {}).get("policy-revision", 0) for policy in policies]

        before = max(revisions())
        yield
        eventually(lambda: min(revisions()) > before, pause=0.3)

    def _endpoints(self):
        with httpx.Client(transport=httpx.HTTPTransport(uds="/run/cilium/cilium.sock"), timeout=60) as agent:
            return agent.get("http://localhost/v1/endpoint").raise_for_status().json()
