"""A plain Linux host with Debian's own servers, on which root and an ordinary user have `netpolicy run`."""

import json
import os
import secrets
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.lab import REPOSITORY, tools
from tests.lab.authority import certificate
from tests.lab.cache import run
from tests.lab.network import configure, machine, route, within
from tests.lab.sealed import SCRATCH, is_sealed
from tests.lab.world import DECOYS, OTHER_DNS

NAME = "host"
PUBLIC_ADDRESS = "93.184.217.1"
ROOT, ORDINARY = 0, 1234
# The clone and the cache may lie in root's home. Here anyone finds them.
SHARED = SCRATCH / "shared"
PROJECT, PROGRAMS, PYTHON = SHARED / "project", SHARED / "bin", SHARED / "venv/bin/python"
TUN = Path("/dev/net/tun")

# Asks the gateway for the address that is its argument, as our client would for one that it had checked.
PINNING = """import contextlib, json, os, socket, ssl, sys
pinned = socket.create_connection((json.load(open(os.environ["NETPOLICY_FILE"]))["gateway"][0], 8443))
pinned.sendall(f"PROXY TCP4 0.0.0.0 {sys.argv[1]} 1 443\\r\\n".encode())
with contextlib.suppress(ssl.SSLError):
    ssl.create_default_context().wrap_socket(pinned, server_hostname="secret.example")"""

_PROGRAMS = {"haproxy": "usr/sbin/haproxy", "unbound": "usr/sbin/unbound*", "passt": "usr/bin/pas*"}


def install():
    return [program for package, pattern in _PROGRAMS.items() for program in tools.debian(package).glob(pattern)]


@cache
def _share():
    assert is_sealed(), "run this through python -m tests.lab"
    for source, target in ((REPOSITORY, PROJECT), (sys.prefix, PYTHON.parents[1])):
        target.mkdir(parents=True)
        run("mount", "--bind", source, target)
    PROGRAMS.mkdir()
    for program in (*install(), certificate()):
        shutil.copy(program, PROGRAMS, follow_symlinks=False)
    # Some machines keep this device for root. The lab gets its own, as open as Debian has it.
    TUN.parent.mkdir(exist_ok=True)
    run("mount", "-t", "tmpfs", "none", TUN.parent)
    os.mknod(TUN, stat.S_IFCHR, os.makedev(10, 200))
    TUN.chmod(0o666)


def statuses(*urls):
    """A command that prints each URL's HTTP status, or 000."""
    each = 'for url; do curl -s --max-time 5 --output /dev/null --write-out "%{http_code}\\n" "$url"; done'
    return ["sh", "-c", each, "-", *urls]


def decoys_tried():
    """The same for every decoy, by address and by name."""
    hosts = [f"[{address}]" if ":" in address else address for address in DECOYS.values()]
    return statuses(*(f"https://{host}/" for host in (*hosts, *(f"{name}.attacker.example" for name in DECOYS))))


@dataclass
class Host:
    addresses: tuple[str, str]
    user: int = ORDINARY

    def policy(self, **settings):
        """The option that names a file with these settings."""
        file = SHARED / f"{secrets.token_hex(4)}.json"
        file.write_text(json.dumps(settings))
        return f"--policy={file}"

    def start(self, *command, env=None, **options):
        """Without the guard."""
        ours = {"PATH": f"{PYTHON.parent}:{PROGRAMS}:/usr/bin:/bin", "PYTHONPATH": str(PROJECT), "HOME": "/"}
        ours |= {"SSL_CERT_FILE": str(PROGRAMS / "ca.crt"), "CURL_CA_BUNDLE": str(PROGRAMS / "ca.crt")}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": PROJECT} | options
        options |= {"env": ours | (env or {}), "user": self.user, "group": self.user, "extra_groups": []}
        return within(NAME, lambda: subprocess.Popen(list(map(str, command)), **options))

    def run(self, *command, input="", **options):
        with self.start(*command, stdin=subprocess.PIPE, **options) as process:
            output = process.communicate(input, timeout=120)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def start_guarded(self, *arguments, **options):
        return self.start(PYTHON, "-m", "netpolicy", "run", *arguments, **options)

    @contextmanager
    def serving(self, *arguments, **options):
        """A guarded command that has printed its first line."""
        with self.start_guarded(*arguments, stdin=subprocess.PIPE, **options) as process:
            try:
                assert process.stdout.readline(), process.stderr.read()
                yield process
            finally:
                process.kill()

    def guarded(self, *arguments, **options):
        return self.run(PYTHON, "-m", "netpolicy", "run", *arguments, **options)


@contextmanager
def running_host(name_server=OTHER_DNS):
    """It has a private address of each family, and a public one."""
    _share()
    resolv_conf = Path("/etc/resolv.conf")  # the lab's own
    before = resolv_conf.read_text()
    resolv_conf.write_text(f"nameserver {name_server}\n")
    with machine(NAME) as addresses:
        configure(NAME, "eth0", [PUBLIC_ADDRESS])
        route(f"{PUBLIC_ADDRESS}/32", addresses[0])
        yield Host(addresses)
    resolv_conf.write_text(before)


def processes_of_the_guard():
    """By id, the command line of each process of this lab that is in a user namespace of its own."""
    found, ours = {}, Path("/proc/self/ns/user").readlink()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (line := (process / "cmdline").read_text()) and (process / "ns/user").readlink() != ours:
                found[int(process.name)] = line.replace("\0", " ")
    return found


def process_of(start):
    """The id of the guard's process whose command line starts so."""
    return next((pid for pid, line in processes_of_the_guard().items() if line.startswith(start)), None)
