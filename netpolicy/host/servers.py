"""The resolver, the gateway and the uplink, each kept running."""

import os
import resource
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from netpolicy.core import ports
from netpolicy.core.errors import GuardError
from netpolicy.core.policy import Policy
from netpolicy.host.linux import bind, mount_empty, own_mounts
from netpolicy.host.log import DenialLog, say
from netpolicy.host.machine import listening_ports, routed_families
from netpolicy.host.network import MTU, NODE, Network, link_end
from netpolicy.namespace import Namespace
from netpolicy.render.layers.capacity import CONNECTIONS, Capacity
from netpolicy.render.layers.haproxy import CHOOSER_SOCKET, haproxy_files
from netpolicy.render.layers.unbound import ClusterNames, launcher, unbound_files
from netpolicy.render.layers.unbound_running import LOGGED_CONFIG, log_files, log_launcher
from netpolicy.render.layout import GATEWAY, RESOLVER, UPLINK

# A server is the first process of a namespace, as in a container. So all of it ends when it does, or when we do.
_CONTAINED = ("setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--kill-child")
_POWERLESS = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs")
_SECONDS_TO_START = 60
_SPARE_FILES = 1500  # of HAProxy, beside two for each connection
_MEMORY, _USERS = Path("/dev/shm"), Path("/run/user")
# Debian's AppArmor profiles let Unbound and pasta open no others.
_UNBOUNDS_HOME, _NODES_FILE = Path("/var/lib/unbound"), _USERS / "0/netns/node"


@dataclass
class Server:
    role: str
    command: list[str]
    is_ready: Callable[[], bool]
    prepare: Callable[[], None]
    """Runs on the thread that starts it. That thread has mounts and a working folder of its own."""
    _last_words: str = ""
    _has_served: bool = False

    def start(self, log: DenialLog) -> None:
        self._thread = threading.Thread(target=self._keep_running, args=[log], daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not self.is_ready():
            if not self._thread.is_alive() or time.monotonic() > deadline:
                raise GuardError(f"the {self.role} did not start. {self._last_words}")
            time.sleep(0.02)
        self._has_served = True

    def _keep_running(self, log: DenialLog) -> None:
        own_mounts()
        self.prepare()
        self._run(log)
        while self._has_served:
            say(f"the {self.role} has ended, and is started again; nothing gets out around it. {self._last_words}")
            time.sleep(0.5)
            self._run(log)

    def _run(self, log: DenialLog) -> None:
        self._last_words = ""
        pipe, command = subprocess.PIPE, [*_CONTAINED, *self.command]
        with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, errors="replace") as it:
            for line in map(str.strip, it.stdout or ()):
                if "from=" not in line:  # which tells of a client
                    self._last_words = f"It last said: {line}"
                else:
                    log.of_server(self.role, line)


def servers(policy: Policy, network: Network) -> Iterator[Server]:
    yield _uplink(network.namespaces[NODE])
    yield _resolver(policy, network)
    if policy.gateway:
        yield _gateway(policy, network.namespaces[GATEWAY])


def _uplink(node: Namespace) -> Server:
    """pasta makes the node's packets into the host's sockets. By itself it would also join the two loopbacks."""

    def name_the_node() -> None:
        _USERS.mkdir(exist_ok=True)
        mount_empty(_USERS)
        _NODES_FILE.parent.mkdir(parents=True)
        _NODES_FILE.touch()
        node.call(lambda: bind(Path("/proc/thread-self/ns/net"), _NODES_FILE))

    command = ["pasta", "--foreground", "--quiet", "--stderr", "--runas", "0:0", "--config-net", "--mtu", str(MTU)]
    command += ["--no-map-gw", "-t", "none", "-u", "none", "-T", "none", "-U", "none", "--no-dhcp", "--no-dhcpv6"]
    command += ["--netns", str(_NODES_FILE), "--no-netns-quit", "--ns-ifname", UPLINK]
    for version in (wanted := routed_families()):
        ours = link_end(UPLINK, version, at_the_node=True)
        command += ["--address", str(ours.ip), "--gateway", str(link_end(UPLINK, version).ip)]
        command += ["--netmask", str(ours.network.prefixlen)] if version == 4 else []
    return Server(UPLINK, command, lambda: node.call(routed_families) >= wanted, name_the_node)


def _resolver(policy: Policy, network: Network) -> Server:
    # It has an IPv4 address even if the host has none, and would wait a second for each upstream of that family.
    routed = routed_families()
    if reachable := tuple(each for each in policy.upstreams if each.address.version in routed):
        policy = policy.model_copy(update={"upstreams": reachable})
    namespace, folder = network.namespaces[RESOLVER], _UNBOUNDS_HOME if _UNBOUNDS_HOME.is_dir() else _MEMORY
    files = unbound_files(policy, ClusterNames(dns=network.name_servers), str(folder)) | log_files()
    command = [*_POWERLESS, *log_launcher(files), *launcher(files), "unbound", "-c", LOGGED_CONFIG]
    move_in = partial(_move_in, namespace, folder, files)
    return Server(RESOLVER, command, lambda: ports.DNS in namespace.call(listening_ports), move_in)


def _gateway(policy: Policy, namespace: Namespace) -> Server:
    """Its one client may have all the connections that our limit on open files allows."""

    def listens() -> bool:
        chooser = f"@{CHOOSER_SOCKET}" in Path("/proc/thread-self/net/unix").read_text()
        return chooser and ports.GATEWAY_SNI in listening_ports()

    connections = min(CONNECTIONS, (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _SPARE_FILES) // 2)
    if connections < 1:
        raise GuardError("the gateway needs more open files; raise `ulimit -Hn` to 4096 or more")
    files = haproxy_files(policy, Capacity(connections_per_pod=connections, connections=connections))
    command = [*_POWERLESS, "haproxy", "-db", "-f", "haproxy.cfg"]
    return Server(GATEWAY, command, lambda: namespace.call(listens), partial(_move_in, namespace, _MEMORY, files))


def _move_in(namespace: Namespace, folder: Path, files: Mapping[str, str]) -> None:
    """The files go onto a mount that the command cannot see."""
    namespace.enter()
    mount_empty(folder)
    os.chdir(folder)
    for name, text in files.items():
        Path(name).write_text(text)
