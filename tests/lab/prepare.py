"""Everything that needs the machine's network, done before the lab is sealed."""

import shutil

from tests.lab import (
    cni,
    container,
    frameworks,
    host,
    images,
    javascript,
    pgbouncer,
    postgres,
    promtool,
    squid,
    tools,
    virtual_machine,
)
from tests.lab.cache import CACHE, run, say

# Debian packages that start no service, by a program that each one brings.
HOST_PACKAGES = {"curl": "curl", "ip": "iproute2", "nft": "nftables", "sysctl": "procps"}
PACKAGES = {
    "buildah": "buildah",
    "git": "git",
    "ipset": "ipset",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "runc": "runc",
}


def _install(packages):
    missing = [package for program, package in packages.items() if not shutil.which(program)]
    if missing or not CACHE.exists():
        say(f"installing Debian packages: {', '.join(missing) or 'none is missing'}")
        run("apt-get", "update")
        run("apt-get", "install", "--yes", "--no-install-recommends", *missing)


def prepare_host():
    """What `netpolicy run` and the sealed network need."""
    _install(HOST_PACKAGES)
    host.install()


def prepare_cluster():
    """What the node, Pulumi and the example agent need."""
    _install(HOST_PACKAGES | PACKAGES)
    tools.cluster_programs()
    tools.debian("containerd")
    tools.go_programs()
    tools.api_server()
    cni.install()
    images.bare()
    images.agent_libraries()


def prepare_everything():
    prepare_cluster()
    prepare_host()
    for major in tools.HELM_VERSIONS:
        tools.helm(major)
    images.services()
    frameworks.install()
    container.install()
    javascript.install()
    promtool.install()
    squid.install()
    postgres.install()
    pgbouncer.install()
    virtual_machine.install()
    tools.wheelhouse()
