"""The hands of verification. It runs in the namespace under test, unprivileged, and judges nothing.

This file's text is sent to a Python that has only the standard library and dnspython. Each line that it reads is
a JSON list of [operation, arguments]; it runs them side by side and prints a JSON list of what happened.
"""

import errno
import http.client
import json
import socket
import ssl
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import dns.exception
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype

SECONDS = 4


def connect(address: str, port: int, sources: Sequence[int] = (0,), udp: bool = False) -> str:
    """One of: open, timeout, no route, or the name of an errno."""
    try:
        with _socket(address, socket.SOCK_DGRAM) as route:
            route.connect((address, port))  # sends nothing
    except OSError:
        return "no route"
    try:
        with _socket(address, socket.SOCK_DGRAM if udp else socket.SOCK_STREAM) as probe:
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
    try:
        response, _ = dns.query.udp_with_fallback(query, server, timeout=SECONDS)
    except (OSError, dns.exception.DNSException) as error:
        return {"code": _name(error), "addresses": []}
    found = [str(item) for rrset in response.answer if rrset.rdtype == dns.rdatatype.from_text(kind) for item in rrset]
    return {"code": dns.rcode.to_text(response.rcode()), "addresses": found}


def https(
    via: Sequence[Any], host: str, preamble: str = "", tunnel: str | None = None, post: Sequence[Any] | None = None
) -> str:
    """Connect to `via`, send `preamble` or ask for a CONNECT `tunnel`, shake hands and, given `post`, send it.

    One of: handshake, HTTP and a status, alert, not TLS, bad certificate, closed, or the name of an errno.
    """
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
        tls = ssl.create_default_context().wrap_socket(connection.sock, server_hostname=host)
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
    OPERATIONS: dict[str, Callable[..., object]] = {"connect": connect, "lookup": lookup, "https": https}
    while line := sys.stdin.readline().strip():
        with ThreadPoolExecutor(32) as threads:
            results = list(threads.map(lambda probe: OPERATIONS[probe[0]](**probe[1]), json.loads(line)))
        print(json.dumps(results), flush=True)
