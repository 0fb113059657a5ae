"""What the guard needs of the host, and what it has to know about it."""

import os
import shutil
import socket
import sys
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

import dns.resolver
from pyroute2 import IPRoute

from netpolicy.core.errors import GuardError
from netpolicy.core.ranges import Address

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}

_PACKAGES = {
    "pasta": "passt",
    "nft": "nftables",
    "unbound": "unbound",
    "haproxy": "haproxy",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
_TUN = "/dev/net/tun"
_BEHIND_THE_STUB = Path("/run/systemd/resolve/resolv.conf")
_MAIN_TABLE, _UNICAST = 254, 1


def require_programs() -> None:
    """Also puts them on our PATH. An ordinary user's lacks the servers, and theirs need our own `python3`."""
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin", "/sbin"])
    if missing := {program: package for program, package in _PACKAGES.items() if not shutil.which(program)}:
        raise GuardError(f"cannot find {', '.join(missing)}; install {' '.join(dict.fromkeys(missing.values()))}")


def require_tun() -> None:
    try:
        os.close(os.open(_TUN, os.O_RDWR))
    except OSError as error:
        raise GuardError(f"{_TUN}: {error.strerror}; as root, run: modprobe tun && chmod 666 {_TUN}") from None


def own_addresses() -> set[Address]:
    with IPRoute() as network:
        return {ip_address(each.get("local") or each.get("address")) for each in network.get_addr()}


def routed_families() -> set[int]:
    """The IP versions in which there is a default route."""
    with IPRoute() as network:
        routes = list(network.get_routes(table=_MAIN_TABLE, dst_len=0, type=_UNICAST))
    return {version for version, family in FAMILIES.items() if any(route["family"] == family for route in routes)}


def name_servers() -> list[Address]:
    """Those that know the host's private zones. The guard's resolver cannot reach one on the host's loopback."""
    file = _BEHIND_THE_STUB if _BEHIND_THE_STUB.exists() else Path("/etc/resolv.conf")
    try:
        listed = [ip_address(str(each)) for each in dns.resolver.Resolver(str(file)).nameservers]
    except dns.resolver.NoResolverConfiguration:
        listed = []
    if usable := [address for address in listed if not address.is_loopback and not address.is_link_local]:
        return usable
    raise GuardError(f"exceptions: {file} has no name server beyond this host to follow a name at; give its address")


def tcp_sockets() -> Iterator[tuple[int, bool, bool]]:
    """Of this thread's namespace: the local port, whether it listens, and whether bytes wait in it."""
    for table in Path("/proc/thread-self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            _, local, _, state, queues, *_ = row.split()
            yield int(local.rpartition(":")[2], 16), state == "0A", bool(queues.strip("0:"))


def listening_ports() -> set[int]:
    return {port for port, listens, _ in tcp_sockets() if listens}
