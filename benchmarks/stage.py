"""Where a contender runs: in a namespace with direct egress, or in one behind nftables and the gateway."""

import asyncio
import logging
import multiprocessing
import os
import re
import resource
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.servers import DNS, running_servers
from netpolicy import Policy
from netpolicy.render.layers.capacity import Capacity
from netpolicy.render.layers.nftables import executor_rules, gateway_rules
from netpolicy.render.layers.pod_limits import gateway_limits
from tests.lab import authority
from tests.lab.cache import run
from tests.lab.gateway import running_gateway
from tests.lab.network import machine, within
from tests.lab.sealed import shadow

DIRECT, GUARDED, GATEWAY = "direct", "guarded", "gateway"

logging.getLogger("executor_client").addHandler(logging.NullHandler())
logging.getLogger("a2a").setLevel(logging.ERROR)


@contextmanager
def staged():
    """Yields the policy of the guarded namespace."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.environ["SSL_CERT_FILE"] = str(authority.certificate())
    shadow(Path("/etc/resolv.conf").resolve(), f"nameserver {DNS}\n")
    with running_servers(), machine(DIRECT), machine(GUARDED), machine(GATEWAY) as gateway:
        run("sysctl", "-w", "net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1")
        policy = Policy(resolver=[DNS], gateway=gateway)
        with running_gateway(policy, GATEWAY):
            within(GATEWAY, lambda: run("nft", "--file", "-", input=gateway_rules(policy) + gateway_limits(Capacity())))
            within(GUARDED, lambda: run("nft", "--file", "-", input=executor_rules(policy)))
            yield policy


def perform(function, *arguments, namespace=DIRECT):
    return within(namespace, asyncio.run, function(*arguments))


def perform_afresh(function, *arguments):
    """In a new process, where no memory that was freed earlier can hide growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(perform, function, *arguments).result()


class Memory:
    """This process's resident memory in MiB, beyond what it was at the start."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._start = self._read("VmRSS")

    def peak(self):
        return self._read("VmHWM") - self._start

    def now(self):
        return self._read("VmRSS") - self._start

    @staticmethod
    def _read(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
