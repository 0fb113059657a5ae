"""The program that sends verification's probes. It runs in the namespace under test, unprivileged, and judges nothing.

This file's text is sent to a Python that has only the standard library and dnspython. Each line that it reads is
a JSON list of [operation, arguments]; it runs them side by side and prints a JSON list of what happened.
"""

import errno
import hashlib
import http.client
import json
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import dns.exception
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype

SECONDS = 4
PRIORITY = 5  # ports.PROBE_PRIORITY, which this file cannot import
_LOOKUP_SECONDS = (1, 2, 3)  # for each try: UDP may be lost, and a busy node is slow
_BUILDING = threading.Lock()


def connect(address: str, port: int, sources: Sequence[int] = (0,), udp: bool = False) -> str:
    """One of: open, timeout, no route, or the name of an errno."""
    try:
        with _socket(address, socket.SOCK_DGRAM) as route:
            route.connect((address, port))  # sends nothing
    except OSError:
        return "no route"
    try:
        with _socket(address, socket.SOCK_DGRAM if udp else socket.SOCK_STREAM) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, PRIORITY)
            _bind(probe, sources)
            probe.connect((address, port))
            if udp:
                with suppress(PermissionError):  # any firewall says this; its ICMP error tells which
                    probe.send(b"")
                probe.recv(1)
    except OSError as error:
        return _name(error)
    return "open"


def lookup(server: str, name: str, kind: str) -> dict[str, Any]:
    """The response code and the addresses."""
    query = dns.message.make_query(name.title().swapcase(), kind)  # by this spelling, `denials` knows a probe
    for seconds in _LOOKUP_SECONDS:
        try:
            response, _ = dns.query.udp_with_fallback(query, server, timeout=seconds)
            break
        except (OSError, dns.exception.DNSException) as error:
            if _name(error) != "timeout" or seconds == _LOOKUP_SECONDS[-1]:
                return {"code": _name(error), "addresses": []}
    found = [str(item) for rrset in response.answer if rrset.rdtype == dns.rdatatype.from_text(kind) for item in rrset]
    return {"code": dns.rcode.to_text(response.rcode()), "addresses": found}


def https(
    via: Sequence[Any], host: str, preamble: str = "", tunnel: str | None = None, post: Sequence[Any] | None = None
) -> str:
    """Connect to `via`, send `preamble` or ask for a CONNECT `tunnel`, shake hands and, given `post`, send it.

    One of: handshake, HTTP and a status, alert, not TLS, bad certificate, closed, or the name of an errno.
    """
    with _BUILDING:  # before connecting: a server waits only so long for the first byte
        context = _tls_context()
    connection = http.client.HTTPConnection(via[0], via[1], timeout=SECONDS + 4)
    try:
        connection.connect()
        if tunnel:
            connection.request("CONNECT", tunnel, headers={"Host": tunnel})
            reply = http.client.HTTPResponse(connection.sock, method="HEAD")
            reply.begin()
            if reply.status != 200:
                return f"proxy answered {reply.status}"
        connection.sock.sendall(preamble.encode())
        tls = context.wrap_socket(connection.sock, server_hostname=host)
        connection = http.client.HTTPConnection(host)
        connection.sock = tls
        if post is None:
            return "handshake"
        connection.request("POST", *post)
        return f"HTTP {connection.getresponse().status}"
    except ssl.SSLCertVerificationError:
        return "bad certificate"
    except ssl.SSLError as error:
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return "not TLS"
        return "alert" if "ALERT" in str(error.reason) or "UNRECOGNIZED_NAME" in str(error.reason) else "closed"
    except (OSError, http.client.HTTPException) as error:
        return _name(error)
    finally:
        connection.close()


def files_of(command: Sequence[str], names: Sequence[str]) -> dict[str, str] | None:
    """Each file's checksum in the folder of the process that runs `command`, or why it has none. None: no process."""
    wanted = "".join(f"{word}\0" for word in command).encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            if (process / "cmdline").read_bytes() == wanted:
                return {name: _checksum(process / "cwd" / name) for name in names}
    return None


def _checksum(file: Path) -> str:
    # The runtime makes this link as it starts the container. Unlike a process's age, its time survives a clock's step.
    started = Path("/dev/fd").lstat().st_mtime
    try:
        if file.stat().st_mtime > started:
            return "was written after the server had started"
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        return f"cannot be read: {error.strerror}"


@cache
def _tls_context() -> ssl.SSLContext:
    """One for all probes, since loading the trust store takes far more CPU than a probe does."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 sets it, and then refuses many a private authority
    return context


def _socket(address: str, kind: socket.SocketKind) -> socket.socket:
    opened = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    opened.settimeout(SECONDS)
    return opened


def _bind(probe: socket.socket, sources: Sequence[int]) -> None:
    """A probe is harmless only from one of these ports, so there is no falling back to another."""
    for port in sources:
        with suppress(OSError):
            return probe.bind(("", port))
    raise OSError(errno.EADDRINUSE, "no probe port is free")


def _name(error: Exception) -> str:
    if isinstance(error, TimeoutError | dns.exception.Timeout):
        return "timeout"
    return errno.errorcode.get(getattr(error, "errno", None) or 0, "closed")


if __name__ == "__main__":
    OPERATIONS: dict[str, Callable[..., object]] = {each.__name__: each for each in (connect, lookup, https, files_of)}
    while line := sys.stdin.readline().strip():
        with ThreadPoolExecutor(32) as threads:
            results = list(threads.map(lambda probe: OPERATIONS[probe[0]](**probe[1]), json.loads(line)))
        print(json.dumps(results), flush=True)
