"""Holds a pod that has no firewall until its NetworkPolicy is seen to be enforced. A CNI may take seconds to do that.

The gateway listens on two ports, and the policy allows one. The closed one must be denied while the open one answers,
at the same replica and in each IP family. Through the Service alone, a dead replica would look like a denial.

This file is in the pods' ConfigMap, and runs beside it on a Python that has only the standard library.
"""

import errno
import hashlib
import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_SILENT_SECONDS = 1.3  # outlasts a SYN's first retransmission
_REFUSALS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EACCES, errno.EPERM)  # a reset comes after a handshake


def obstacle(service: str, open_port: int, closed_port: int, patience: float) -> str:
    """Empty once the policy has been seen at work. `patience` is for the open port, in seconds."""
    try:
        if replica := _replica_at(service, open_port, patience):
            if not _is_denied(replica, closed_port):
                return "the NetworkPolicy is not enforced: a port that it closes has answered. Check the CNI"
            if _replica_at(replica, open_port, patience) == replica:
                return ""
    except OSError:
        pass
    return f"the gateway at {service} does not answer, so the NetworkPolicy cannot be tried"


def _replica_at(address: str, port: int, patience: float) -> str:
    with socket.create_connection((address, port), patience) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.makefile().read().partition("replica=")[2]


def _is_denied(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), _SILENT_SECONDS).close()
    except OSError as error:
        return isinstance(error, TimeoutError) or error.errno in _REFUSALS
    return False


def _is_in_force(folder: Path) -> bool:
    """Before the guard is enforced, and while it is taken off, there is no policy to wait for."""
    facts = json.loads((folder / "deployment.json").read_text())["facts"]
    return bool(facts["enforced"] and not facts["removing"])


def main(folder: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    text, told = (folder / "gate.json").read_bytes(), ""
    settings, started = json.loads(text), time.monotonic()
    open_port, closed_port = settings["ports"]
    while _is_in_force(folder):
        patience = 0.2 if time.monotonic() - started < 3 else 2  # a CNI drops a pod's first packets
        with ThreadPoolExecutor() as threads:
            found = threads.map(
                partial(obstacle, open_port=open_port, closed_port=closed_port, patience=patience), settings["gateway"]
            )
        if not (why := max(found)):
            break
        if why != told:
            print(f"holding the pod, since {(told := why)}", flush=True)
        time.sleep(0.1)
    Path("/dev/termination-log").write_text(hashlib.sha256(text).hexdigest())


if __name__ == "__main__":
    main(Path(__file__).parent)
