"""Putting the guard around this process, and then becoming the command.

Nothing stands between the command and its caller, so signals, the terminal and the exit code need no forwarding.
"""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from netpolicy.core.errors import GuardError
from netpolicy.core.policy import POLICY_VARIABLE, Policy
from netpolicy.host import files, machine
from netpolicy.host.linux import Identity
from netpolicy.host.network import Network, enforced_policy, new_namespaces
from netpolicy.host.relay import Published
from netpolicy.host.supervisor import start_supervisor
from netpolicy.render.layout import EXECUTOR, POLICY_FILE
from netpolicy.render.pod.spec import NO_PROXY_NAMES, guard_variables
from netpolicy.verify.local import verify_namespace
from netpolicy.verify.report import Verification


class GuardedProcess:
    """Making one changes this process for good. It must have no other thread."""

    def __init__(self, intent: Policy, published: Sequence[Published]) -> None:
        machine.require_programs()
        machine.require_tun()
        if not (routed := machine.routed_families()):
            raise GuardError("this host has no default route, which pasta needs; start once the network is up")
        self._identity, families = Identity(), {4, *routed}
        self._policy = policy = enforced_policy(intent, families)
        name_servers = machine.name_servers() if policy.moving_exceptions else []
        listeners = {each: each.listen() for each in published}  # while a low port is still ours to take

        self._identity.become_owner()
        files.hide_sockets()
        files.write_files(policy)
        network = Network(new_namespaces(files.FOLDER / "namespaces"), families, name_servers)
        network.connect(policy, sorted({each.inner_port for each in published}))
        start_supervisor(policy, network, listeners)
        self._namespace = network.namespaces[EXECUTOR]

    def verify(self, callback_url: str) -> Verification:
        return verify_namespace(self._namespace, self._policy, callback_url)

    def enter(self) -> None:
        self._namespace.enter()
        self._identity.become_guest()

    def become(self, command: Sequence[str]) -> NoReturn:
        """Raises OSError if there is no such program."""
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], list(command), self._environment())

    def _environment(self) -> dict[str, str]:
        """The one that we were started with, since both we and Python have changed `os.environ`."""
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        own = {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
        ours = guard_variables(self._policy) | {POLICY_VARIABLE: str(files.FOLDER / POLICY_FILE)}
        both = {name: f"{own[name]},{ours[name]}" for name in NO_PROXY_NAMES if own.get(name) and name in ours}
        return own | ours | both
