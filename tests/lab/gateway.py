"""The image's own HAProxy and Unbound, on the product's rendered configs, without a cluster."""

import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from netpolicy.core import ports
from netpolicy.render.layers.haproxy import haproxy_files
from netpolicy.render.layers.unbound import launcher, unbound_files
from netpolicy.render.layout import GATEWAY
from netpolicy.render.manifests.servers import SERVERS
from tests.lab.cache import run
from tests.lab.container import in_image, write_config
from tests.lab.network import own, within
from tests.lab.waiting import eventually


def gateway_metrics(address):
    """Each series' value."""
    return parse_metrics(httpx.get(f"http://{address}:{ports.GATEWAY_METRICS}/metrics", timeout=30, verify=False).text)


def parse_metrics(text):
    series = (line.removeprefix("netpolicy_gateway_").split() for line in text.splitlines() if line[0] != "#")
    return {name: int(value) for name, value in series}


def socket_memory(namespace):
    """The bytes that Linux charges for a namespace's TCP buffers."""
    listing = within(namespace, run, "ss", "--tcp", "--memory", "--numeric")
    return sum(int(n) for line in re.findall(r"skmem:\((.*?)\)", listing) for n in re.findall(r"\b[rwf](\d+)", line))


def client_hello(name):
    """The least that HAProxy takes for the start of TLS, with any bytes as the name."""

    def sized(width, data):
        return len(data).to_bytes(width) + data

    extensions = sized(2, b"\0\0" + sized(2, sized(2, b"\0" + sized(2, name))))
    hello = b"\3\3" + bytes(32) + sized(1, b"") + sized(2, b"\xc0\x2f") + sized(1, b"\0") + extensions
    return b"\x16\3\1" + sized(2, b"\1" + sized(3, hello))


@contextmanager
def running_gateway(policy, namespace=None, capacity=None):
    """HAProxy at `policy.gateway`, in the lab's first namespace or a named one. Yields the path of its log."""
    if namespace is None:
        own(*map(str, policy.gateway))
    with running(SERVERS[GATEWAY].command, haproxy_files(policy, capacity), namespace, ports.GATEWAY_HEALTH) as log:
        eventually(lambda: _chooser_listens(namespace))
        yield log
    eventually(lambda: not _chooser_listens(namespace), pause=0.01)


def _chooser_listens(namespace):
    return "@chooser" in within(namespace, Path("/proc/thread-self/net/unix").read_text)


@contextmanager
def running_resolver(policy, namespace, cluster=None):
    """Unbound, in a named namespace."""
    files = unbound_files(policy, cluster)
    with running([*launcher(files), "/usr/sbin/unbound", "-c", "unbound.conf"], files, namespace, ports.DNS) as log:
        yield log


@contextmanager
def running(command, files, namespace, port):
    """Yields the path of the server's log, which lies among its files."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = in_image(command, write_config(Path(folder), files))
        server = within(namespace, lambda: subprocess.Popen(command, stdout=output, stderr=output))

        def listening():
            if server.poll() is not None:
                raise RuntimeError(log.read_text())
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            within(namespace, eventually, listening)
            yield log
        finally:
            server.terminate()  # a launcher passes this on
            server.wait(60)
