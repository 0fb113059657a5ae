"""A real HTTPS server in an API server's place, which misbehaves on cue."""

import hashlib
import json
import socket
import struct
from base64 import b64encode
from contextlib import closing

from netpolicy.cluster.api import Cluster
from tests.lab import authority
from tests.lab.receiver import Receiver

NAME, ADDRESS = "api.cluster.example", "35.200.9.10"
POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent", "namespace": "agents"}}


def answer(status, message=None, headers=""):
    body = json.dumps({"message": message or f"said {status}"} if status >= 300 else POD, separators=(",", ":"))
    return f"HTTP/1.1 {status} -\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def closing_after(data):
    return lambda writer: (writer.write(data), writer.close())


def reset(writer):
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


class ScriptedServer(Receiver):
    """Each request takes a step from `script`: bytes, or a function of the writer. After the last, all succeed."""

    def __init__(self):
        super().__init__(NAME, ADDRESS, "127.0.0.1", reply=self._reply)
        self.script = []

    async def _reply(self, request, writer):
        step = self.script.pop(0) if self.script else _success(request)
        step(writer) if callable(step) else writer.write(step)


def _success(request):
    if not (key := request.headers.get("sec-websocket-key")):
        return answer(200)
    accept = b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest())
    head = b"HTTP/1.1 101 -\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %b\r\n\r\n" % accept
    return head + b"\x82\x06\x01hello\x88\x00"  # a frame of standard output, and one that closes


def cluster_at(host, proxy_url=None):
    cluster = {"server": f"https://{host}", "certificate-authority": str(authority.certificate())}
    cluster |= {"proxy-url": proxy_url} if proxy_url else {}
    entries = {"cluster": cluster, "user": {"token": "token"}, "context": {"cluster": "it", "user": "it"}}
    lists = {f"{kind}s": [{"name": "it", kind: entry}] for kind, entry in entries.items()}
    return Cluster(json.dumps({"current-context": "it", **lists}))


def read(cluster):
    return cluster.get("Pod", "agent", "agents")


def execute(cluster):
    with closing(cluster.stream("exec", "agents", "agent", "app", command=["true"])) as channel:
        return channel.read_stdout(30)
