"""A Linux network namespace, and the guard's rules in it."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def is_hosts(self) -> bool:
        """Whether this is the namespace of the machine's first process, or the one that we were started in."""
        ours = os.fstat(self._file.fileno())
        return any(os.path.samestat(ours, Path(f"/proc/{who}/ns/net").stat()) for who in ("self", 1))

    def call(self, function: Callable[[], T]) -> T:
        """Run a function inside, on a thread of its own. Processes that it starts stay inside."""

        def inside() -> T:
            try:
                netns.setns(self._file.fileno(), flags=0, fork=False)
            except OSError as error:
                raise NamespaceError(f"cannot enter {self.label}: {os.strerror(error.errno or 0)}") from None
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def families(self) -> set[int]:
        """The IP versions in which it has a routable address."""

        def read() -> set[int]:
            with IPRoute() as network:
                return {6 if ":" in address.get("address") else 4 for address in network.get_addr(scope=0)}

        return self.call(read)

    def nft(self, *arguments: str, text: str = "") -> str:
        return self.call(lambda: run_nft(["nft", *arguments], text))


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
    """Replace the guard's two tables in one transaction. On any error the old rules stay."""
    rules = executor_rules(policy)
    if not allow_host and namespace.is_hosts():
        raise NamespaceError(f"{namespace.label} is the host's own and would be cut off; --allow-host overrides this")
    namespace.nft("--file", "-", text=rules)
