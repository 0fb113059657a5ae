"""A Linux network namespace, and the guard's rules in it."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from pyroute2 import IPRoute, netns

from netpolicy.core.errors import GuardError
from netpolicy.core.policy import Policy
from netpolicy.render.layers.nftables import executor_rules

T = TypeVar("T")


class NamespaceError(GuardError):
    """The namespace cannot be entered or changed."""


class Namespace:
    """Held open, so that a process id that is reused cannot lead to another namespace."""

    def __init__(self, path: Path, label: str) -> None:
        self.label = label
        try:
            self._file = path.open("rb")
        except FileNotFoundError:
            raise NamespaceError(f"{label} does not exist") from None
        except OSError as error:
            raise NamespaceError(f"cannot open {label}: {error.strerror}") from None

    @classmethod
    def named(cls, name: str) -> Self:
        if "/" in name:
            raise NamespaceError(f"{name!r} is a path; give a name as `ip netns` lists it")
        return cls(Path("/run/netns", name), f"namespace {name!r}")

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(Path(f"/proc/{pid}/ns/net"), f"the namespace of process {pid}")

    @classmethod
    def new(cls, path: Path, label: str) -> Self:
        """One that lasts while it is held or has a process. `path` names it for a moment."""
        netns.create(str(path))
        try:
            return cls(path, label)
        finally:
            netns.remove(str(path))

    def fileno(self) -> int:
        return self._file.fileno()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def processes(self) -> set[int]:
        """Those inside, of all that we may look at."""
        ours, found = os.fstat(self.fileno()), set()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.path.samestat(ours, (process / "ns/net").stat()):
                    found.add(int(process.name))
        return found

    def is_hosts(self) -> bool:
        """Whether we were started in it, or the machine's first process was."""
        return not self.processes().isdisjoint((1, os.getpid()))

    def enter(self) -> None:
        """For the rest of this thread's life. Processes that it starts stay inside."""
        try:
            netns.setns(self.fileno(), flags=0, fork=False)
        except OSError as error:
            raise NamespaceError(f"cannot enter {self.label}: {os.strerror(error.errno or 0)}") from None

    def call(self, function: Callable[[], T]) -> T:
        """Run a function inside, on a thread of its own."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.enter).result()
            return thread.submit(function).result()

    def link_of_a_sandbox(self) -> str | None:
        """One that a process feeds with its own packets, as gVisor and virtual machines do.

        The kernel has no address on it, and a packet socket or a tap device stands in for its stack.
        """

        def read() -> str | None:
            rows = Path("/proc/thread-self/net/packet").read_text().splitlines()[1:]
            tapped = {int(row.split()[4]) for row in rows}
            with IPRoute() as network:
                addressed = {address["index"] for address in network.get_addr(scope=0)} | {1}  # with loopback
                links = [link for link in network.get_links() if link["index"] not in addressed]
            fed = (link for link in links if link["index"] in tapped or link.get(("linkinfo", "kind")) == "tun")
            return next((link.get("ifname") for link in fed), None)

        return self.call(read)

    def families(self) -> set[int]:
        """The IP versions in which it has a routable address."""

        def read() -> set[int]:
            with IPRoute() as network:
                return {6 if ":" in address.get("address") else 4 for address in network.get_addr(scope=0)}

        return self.call(read)

    def nft(self, *arguments: str, text: str = "") -> str:
        return self.call(lambda: run_nft(["nft", *arguments], text))

    def load(self, rules: str) -> None:
        """In one transaction. On any error the old rules stay."""
        self.nft("--file", "-", text=rules)


def run_nft(command: list[str], text: str) -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise NamespaceError(f"{command[0]} is not on the PATH; install nftables and util-linux") from None
    if done.returncode < 0:
        raise GuardError(
            f"nft crashed (signal {-done.returncode}). Version 1.0 does so on rules that 1.1 has loaded, "
            "such as a guarded pod's; use a newer nft"
        )
    if done.returncode:
        raise NamespaceError(f"nft: {done.stderr.strip().partition(chr(10))[0]}")
    return done.stdout


def apply_rules(policy: Policy, namespace: Namespace, *, allow_host: bool = False) -> None:
    """Replace the guard's two tables."""
    rules = executor_rules(policy)
    if namespace.is_hosts():
        if not allow_host:
            raise NamespaceError(
                f"{namespace.label} is the host's own and would be cut off; --allow-host overrides this"
            )
    elif link := namespace.link_of_a_sandbox():
        raise NamespaceError(
            f"link {link} of {namespace.label} belongs to a sandbox or a virtual machine, whose packets these rules "
            "would never see; guard it from outside, as `firewall: false` does in a cluster"
        )
    namespace.load(rules)
