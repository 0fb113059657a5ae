"""One real Kubernetes node, dual-stack, with kube-router enforcing NetworkPolicies.

As on GKE, its Service range, its IPv6 pod range and its API endpoint look public, so only discovery can deny them.
"""

import json
import os
import secrets
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.lab import authority, images, tools
from tests.lab.cache import run, say
from tests.lab.network import machine, route, within
from tests.lab.sealed import SCRATCH, shadow
from tests.lab.waiting import eventually
from tests.lab.world import CONTROL_PLANE

POD_RANGES = ("10.244.0.0/24", "2600:1f14:244::/64")
SERVICE_RANGES = ("34.118.224.0/20", "fd00:96::/112")
API_SERVICE = "34.118.224.1"
CLUSTER_DNS = "34.118.224.10"  # answers once a test has started it
STATE = SCRATCH / "node"
RUNTIME_WRAPPERS = STATE / "runtime"  # a test may put its own runc here

# The kubelet insists on these machine-wide settings. It is shown private files that already hold them.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
# kube-router 2.1.0 (which has reported security flaws: for the lab only) has three dual-stack faults. It names IPv6
# sets without their prefix, refuses neighbour discovery, and restores stale copies of the other family's sets.
# On a dual-stack node kube-router 2.1.0 names its IPv6 sets without their prefix, refuses neighbour discovery, and
# restores stale copies of the other IP family's sets.
ROUTER_WRAPPERS = {
    "ip6tables-restore": "sed 's/--match-set KUBE-/--match-set inet6:KUBE-/g; s/-j REJECT *$/! -p ipv6-icmp &/'"
    ' | /usr/sbin/ip6tables-restore "$@"',
    "ipset": '[ "$1" = save ] || exec /usr/sbin/ipset "$@"',
}
CONTAINERD = """version = 2
root = "{state}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{state}/cni" }}
"""


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))


def apply(manifest, *arguments):
    return kubectl("apply", "--filename=-", *arguments, input=json.dumps(manifest))


def guard_objects(namespace):
    """Whatever a guard of this namespace has in the cluster, but for the namespaces themselves."""
    kinds = kubectl("api-resources", "--api-group=admissionregistration.k8s.io", "--output=name").split()
    admission = kubectl("get", ",".join(kinds), "--output=name").split()
    beside_servers = kubectl("get", "deploy,service,netpol,pdb", "-n", f"{namespace}-guard", "--output=name").split()
    beside_executors = kubectl("get", "configmap,netpol", "-n", namespace, "--output=name").split()
    ours = [name for name in admission if f".{namespace}." in name]
    return ours + beside_servers + [name for name in beside_executors if "/callback-guard" in name]


def import_image(archive):
    run("ctr", "--namespace=k8s.io", "images", "import", archive)


def write(name, content):
    path = STATE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


class Node:
    def __init__(self, addresses):
        self.addresses = addresses
        self.processes = {}

    def start(self, program, *arguments, env=None, under=(), path=None):
        command = [*under, path or program, *arguments]
        with (STATE / f"{program}.log").open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": STATE, "env": env, "start_new_session": True}
            self.processes[program] = within("node", lambda: subprocess.Popen(command, **options))

    def stop(self, program):
        process = self.processes.pop(program)
        process.kill()
        process.wait()

    def check(self):
        """Raise if a part has died, or if kube-router gave up on a sync: it then enforces nothing."""
        for program, process in self.processes.items():
            log = STATE / f"{program}.log"
            if process.poll() is not None or (program == "kube-router" and "Aborting sync" in log.read_text()):
                raise RuntimeError(f"{program} failed:\n{log.read_text()[-3000:]}")

    def wait(self, *command, saying=""):
        def succeeds():
            self.check()
            done = within("node", lambda: subprocess.run(command, capture_output=True, text=True))
            return done.returncode == 0 and saying in done.stdout

        eventually(succeeds, pause=0.3)

    @contextmanager
    def dropping_dns_except_from(self, addresses):
        """As a CNI's own rules might, unknown to Kubernetes."""
        spared = ", ".join(address for address in addresses if ":" not in address)
        chain = f"type filter hook forward priority -10; ip saddr != {{ {spared} }} udp dport 53 drop;"
        within("node", lambda: run("nft", "--file", "-", input=f"table ip cut {{\nchain dns {{ {chain} }}\n}}"))
        try:
            yield
        finally:
            within("node", run, "nft", "delete", "table", "ip", "cut")

    @contextmanager
    def ignoring_network_policies(self):
        self.stop("kube-router")
        for program in ("iptables", "ip6tables"):
            within("node", run, program, "--flush", "FORWARD")
        try:
            yield
        finally:
            self.start_enforcer()

    @classmethod
    def protect_the_machine(cls):
        """For a CNI that would change it."""

    def network_plugins(self):
        """Their folder, and the config of the one to use."""
        ipam = {"type": "host-local", "ranges": [[{"subnet": subnet}] for subnet in POD_RANGES]}
        ipam["routes"] = [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]
        return tools.cluster_programs() / "lib/cni", {"type": "ptp", "ipam": ipam}

    def _control_plane(self):
        token, serving = secrets.token_hex(), authority.issue(CONTROL_PLANE, self.addresses[0], API_SERVICE)
        pem = write("api.pem", serving.private_key_and_cert_chain_pem.bytes().decode())
        key = write("accounts.key", serving.private_key_pem.bytes().decode())
        for name, host in (("kubeconfig", CONTROL_PLANE), ("local.kubeconfig", self.addresses[0])):
            cluster = {"server": f"https://{host}:6443", "certificate-authority": str(authority.certificate())}
            entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "lab", "user": "lab"}}
            lists = {f"{kind}s": [{"name": "lab", kind: entry}] for kind, entry in entries.items()}
            write(name, {"apiVersion": "v1", "kind": "Config", "current-context": "lab", **lists})
        etcd = "http://127.0.0.1:2379"
        self.start("etcd", "--data-dir=etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}")
        self._api_options = (
            f"--etcd-servers={etcd}",
            f"--advertise-address={self.addresses[0]}",
            f"--service-cluster-ip-range={','.join(SERVICE_RANGES)}",
            f"--tls-cert-file={pem}",
            f"--tls-private-key-file={pem}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://lab",
            f"--token-auth-file={write('tokens', f'{token},admin,1,system:masters')}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
        )
        self._start_api_server("kube-apiserver", None, 6443)

    def _start_api_server(self, name, version, port, *more):
        path, *options = tools.api_server(version)
        self.start(name, *options, *self._api_options, f"--secure-port={port}", *more, path=path)
        server = f"--server=https://{self.addresses[0]}:{port}"
        self.wait("kubectl", f"--kubeconfig={STATE}/local.kubeconfig", server, "get", "--raw=/readyz")

    def upgrade_api_server(self, version):
        """As behind a load balancer: a second replica takes the endpoint's traffic while the first is replaced."""
        self._start_api_server("second-apiserver", version, 6444, "--endpoint-reconciler-type=none")
        _lead_endpoint_to(self.addresses[0], 6444)
        self.stop("kube-apiserver")
        self._start_api_server("kube-apiserver", version, 6443)
        _lead_endpoint_to(self.addresses[0], 6443)
        self.stop("second-apiserver")

    def _runtime(self):
        plugins, plugin = self.network_plugins()
        write("cni/lab.conflist", {"cniVersion": "0.4.0", "name": "lab", "plugins": [plugin]})
        config = CONTAINERD.format(state=STATE, pause=images.BARE, plugins=plugins)
        RUNTIME_WRAPPERS.mkdir()
        env = os.environ | {"PATH": f"{RUNTIME_WRAPPERS}:{os.environ['PATH']}"}
        self.start("containerd", f"--config={write('containerd.toml', config)}", env=env)
        self.wait("ctr", "version")
        for archive in (images.bare(), images.guard(), images.agent(STATE / "agent.tar")):
            import_image(archive)
        run("ctr", "--namespace=k8s.io", "images", "tag", images.GUARD, images.NEXT_GUARD)
        (STATE / "agent.tar").unlink()

    def _components(self):
        access = "--kubeconfig=local.kubeconfig"
        alone = (access, "--leader-elect=false", "--secure-port=0")
        self.start(
            "kube-controller-manager",
            *alone,
            "--service-account-private-key-file=accounts.key",
            f"--root-ca-file={authority.certificate()}",
            "--allocate-node-cidrs",
            f"--cluster-cidr={','.join(POD_RANGES)}",
            "--kube-api-qps=200",
        )
        self.start("kube-scheduler", *alone)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [CLUSTER_DNS],
            "clusterDomain": "cluster.local",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "featureGates": {"KubeletInUserNamespace": True},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "10Mi"},
        }
        self.start(
            "kubelet", access, f"--config={write('kubelet.json', kubelet)}", f"--node-ip={','.join(self.addresses)}"
        )
        self.wait("kubectl", f"--kubeconfig={STATE}/local.kubeconfig", "get", "nodes", saying=" Ready")
        self.start_network()

    def start_network(self):
        access = "--kubeconfig=local.kubeconfig"
        self.start("kube-proxy", access, "--proxy-mode=nftables", "--conntrack-max-per-core=0", "--oom-score-adj=0")
        self.start_enforcer()

    def start_enforcer(self):
        for name, script in ROUTER_WRAPPERS.items():
            write(f"wrappers/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        self.start(
            "kube-router",
            "--kubeconfig=local.kubeconfig",
            "--hostname-override=node1",
            *("--run-firewall", "--run-router=false", "--run-service-proxy=false"),
            *("--enable-cni=false", "--enable-ipv6"),
            *(f"--service-cluster-ip-range={cidr}" for cidr in SERVICE_RANGES),
            env=os.environ | {"PATH": f"{STATE}/wrappers:{os.environ['PATH']}"},
        )
        self.wait("ip6tables", "--list-rules", "FORWARD", saying="KUBE-ROUTER")


def _join_the_world(addresses):
    for cidr in (*POD_RANGES, *SERVICE_RANGES):
        route(cidr, addresses[":" in cidr])
    settings = ("ipv4.ip_forward=1", "ipv6.conf.all.forwarding=1", "ipv4.icmp_ratelimit=0", "ipv6.icmp.ratelimit=0")
    within("node", run, "sysctl", "-w", *(f"net.{setting}" for setting in settings))
    _lead_endpoint_to(addresses[0], 6443)


def _lead_endpoint_to(address, port):
    endpoint = f"""table ip api_endpoint
    flush table ip api_endpoint
    table ip api_endpoint {{
      chain output {{
        type nat hook output priority -100; ip daddr {CONTROL_PLANE} tcp dport 6443 dnat to {address}:{port}
      }}
      chain source {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
    }}"""
    run("nft", "--file", "-", input=endpoint)


@contextmanager
def running_node(kind=Node):
    """Needs the world. Its pods and mounts end with the lab."""
    say("starting the Kubernetes node")
    STATE.mkdir()
    kind.protect_the_machine()
    run("mount", "--make-rshared", "/")
    for folder in ("/var/lib", "/var/log"):
        run("mount", "-t", "tmpfs", "none", folder)
    for name, value in KUBELET_SYSCTLS.items():
        shadow(Path("/proc/sys", name), f"{value}\n")
    socket.sethostname("node1")
    folders = (tools.cluster_programs() / "bin", tools.debian("containerd") / "usr/bin", tools.go_programs())
    python, _, system = os.environ["PATH"].partition(":")
    os.environ |= {"PATH": ":".join([python, *map(str, folders), system]), "KUBECONFIG": str(STATE / "kubeconfig")}
    os.environ["KUBECACHEDIR"] = str(STATE / "kubectl")

    with machine("node") as addresses:
        node = kind(addresses)
        try:
            _join_the_world(addresses)
            node._control_plane()
            node._runtime()
            node._components()
            yield node
            node.check()
        finally:
            for program in list(node.processes):
                node.stop(program)
