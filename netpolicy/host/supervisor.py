"""The process that stays beside the command: it keeps the servers running, relays, logs, and clears up afterwards.

It is no child of the command and has no terminal, so a Ctrl-C or a SIGTERM leaves the command its network until
it has ended. If the supervisor is killed, the servers and the uplink go with it.
"""

import asyncio
import os
import resource
import signal
import socket
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

from netpolicy.core.errors import GuardError
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.host.files import cover_files
from netpolicy.host.log import DenialLog, say
from netpolicy.host.machine import FAMILIES, listening_ports, own_addresses, tcp_sockets
from netpolicy.host.network import NODE, Network, link_end
from netpolicy.host.relay import Published, connect, listen, relay
from netpolicy.host.servers import servers
from netpolicy.namespace import Namespace
from netpolicy.programs.log_firewall import SECONDS, new_refusals
from netpolicy.render.layout import EXECUTOR

_READY = b"ready"
_LOOK_SECONDS = 0.5  # between two looks at the host
_DRAIN_SECONDS = 5  # for what the command sent last


def start_supervisor(policy: Policy, network: Network, listeners: Mapping[Published, socket.socket]) -> None:
    """For this process, which is about to become the command. Returns once every layer is up."""
    command, (hearing, telling) = os.pidfd_open(os.getpid()), os.pipe()
    if not (parent := os.fork()):
        try:
            os.setsid()
            if not os.fork():
                held: list[Namespace | socket.socket] = [*network.namespaces.values(), *listeners.values()]
                _detach({command, telling, *(each.fileno() for each in held)})
                asyncio.run(_supervise(_Supervisor(policy, network), listeners, command, telling))
        except Exception as error:
            os.write(telling, str(error).encode())
        finally:
            os._exit(0)
    os.waitpid(parent, 0)
    os.close(telling)
    with os.fdopen(hearing, "rb") as answer:
        if (told := answer.read()) != _READY:
            raise GuardError(told.decode() or "the guard's supervisor ended as it started")


def _detach(needed: set[int]) -> None:
    """Holding the command's input or output would keep a pipeline waiting."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a service manager sends these to every process
        signal.signal(stop, signal.SIG_IGN)
    nothing = os.open(os.devnull, os.O_RDWR)
    for held in {int(each.name) for each in Path("/proc/self/fd").iterdir()} - {2, nothing, *needed}:
        os.dup2(nothing, held, inheritable=held < 2)
    os.chdir("/")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


async def _supervise(
    it: "_Supervisor", listeners: Mapping[Published, socket.socket], command: int, telling: int
) -> None:
    await it.start(listeners)
    os.write(telling, _READY)
    os.close(telling)
    try:
        await it.serve_until_the_end_of(command)
    except Exception as error:
        say(f"the guard has failed, and the command is left without a network: {error!r}")


class _Supervisor:
    def __init__(self, policy: Policy, network: Network) -> None:
        self._policy, self._network, self._executor = policy, network, network.namespaces[EXECUTOR]
        self._log = DenialLog(policy)
        self._in_the_node = ThreadPoolExecutor(1, initializer=network.namespaces[NODE].enter)
        self._published: list[asyncio.Task[None]] = []
        self._to_localhost: dict[tuple[Address, int], asyncio.Task[None]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._refusals = {role: Counter[str]() for role in (EXECUTOR, NODE)}
        self._later_addresses: set[Address] = set()

    async def start(self, listeners: Mapping[Published, socket.socket]) -> None:
        await asyncio.to_thread(self._start_servers)
        for published, listener in listeners.items():
            dial = partial(self._dial_the_command, published.inner_port)
            self._published.append(asyncio.create_task(relay(listener, dial, self._connections)))
        await self._follow_the_host()

    def _start_servers(self) -> None:
        every = list(servers(self._policy, self._network))
        for server in every:
            server.start(self._log)
        for server in every:
            server.wait_until_ready()

    async def serve_until_the_end_of(self, command: int) -> None:
        ended, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_reader(command, ended.set)
        next_log = loop.time() + SECONDS
        while not ended.is_set():
            await self._follow_the_host()
            if loop.time() > next_log:
                next_log = loop.time() + SECONDS
                await asyncio.to_thread(self._log_refusals)
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _LOOK_SECONDS)
        loop.remove_reader(command)
        for task in self._published:
            task.cancel()
        await asyncio.to_thread(self._clear_up)
        self._log.sum_up()

    async def _dial_the_command(self, port: int, client: Address) -> socket.socket:
        """From the client's own address, where that means anything to the command."""
        is_foreign = client.version in self._network.families and not (client.is_loopback or client.is_link_local)
        version = client.version if is_foreign else 4
        made = await asyncio.get_running_loop().run_in_executor(self._in_the_node, socket.socket, FAMILIES[version])
        if is_foreign:
            made.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            made.bind((str(client), 0))
        return await connect(made, link_end(EXECUTOR, version).ip, port)

    async def _follow_the_host(self) -> None:
        with suppress(OSError):  # it is between two files, and the next look will find the new one
            cover_files()
        await asyncio.to_thread(self._deny_new_addresses)
        await self._share_localhost()

    def _deny_new_addresses(self) -> None:
        if (later := {each for each in own_addresses() if not self._policy.denial(each)}) != self._later_addresses:
            self._later_addresses = later
            self._network.load_node_rules(self._policy, later)

    async def _share_localhost(self) -> None:
        """As without the guard, an excepted port is the host's while it listens there, and else the command's."""
        peers = [*self._policy.fixed_exceptions, *filter(None, [self._policy.proxy])]
        excepted = {(peer.address, peer.port) for peer in peers if peer.address.is_loopback}
        listening = await asyncio.to_thread(listening_ports) if excepted else set()
        for address, port in excepted:
            if port not in listening and (task := self._to_localhost.pop((address, port), None)):
                task.cancel()
            elif port in listening and (address, port) not in self._to_localhost:
                with suppress(OSError):  # the command was there first
                    listener = self._executor.call(partial(listen, address, port))
                    relaying = relay(listener, partial(_dial_the_host, address, port), self._connections)
                    self._to_localhost[address, port] = asyncio.create_task(relaying)

    def _log_refusals(self) -> None:
        for role, told in self._refusals.items():
            with suppress(CalledProcessError):  # the host's root has taken that firewall away
                for line in self._network.namespaces[role].call(partial(new_refusals, told)):
                    self._log.of_firewall(line)

    def _clear_up(self) -> None:
        for process in self._executor.processes() - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self._log_refusals()
        deadline, quiet_looks = time.monotonic() + _DRAIN_SECONDS, 0
        while quiet_looks < 2 and time.monotonic() < deadline:
            time.sleep(0.03)
            sockets = (each.call(lambda: list(tcp_sockets())) for each in self._network.namespaces.values())
            quiet_looks = 0 if any(waits for table in sockets for *_, waits in table) else quiet_looks + 1


async def _dial_the_host(address: Address, port: int, _: Address) -> socket.socket:
    return await connect(socket.socket(FAMILIES[address.version]), address, port)
