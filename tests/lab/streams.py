"""Answers that take minutes to arrive, as a model's do, and calls that read them from a pod."""

import asyncio
import secrets
import subprocess
import threading
from contextlib import contextmanager

from tests.lab.waiting import eventually


@contextmanager
def open_streams(world, pod, count=1):
    """Each gets a line every half second for as long as the block lasts, and must then have every one of them."""
    path, may_end, sent = f"/{secrets.token_hex()}", threading.Event(), []
    otherwise = world.receiver.reply

    async def drip(request, writer):
        if request.target != path:
            await otherwise(request, writer)
            return
        sent.append(lines := [])
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while not may_end.is_set():
            lines.append(line := f"{len(lines):07}\n")
            writer.write(b"8\r\n%s\r\n" % line.encode())
            await asyncio.sleep(0.5)
        writer.write(b"0\r\n\r\n")

    world.receiver.reply = drip
    command = [
        "kubectl",
        "exec",
        "-n",
        pod.namespace,
        pod.name,
        "--",
        "curl",
        "-sS",
        f"https://api.model.example{path}",
    ]
    calls = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(count)]
    try:
        eventually(lambda: len(sent) == count)
        yield
    finally:
        may_end.set()
        world.receiver.reply = otherwise
        results = [call.communicate(timeout=60) for call in calls]
    assert [call.returncode for call in calls] == [0] * count, [error for _, error in results]
    assert sorted(read for read, _ in results) == sorted("".join(lines) for lines in sent)
    print(f"{count} streams of {len(sent[0]) / 2:.0f} s, all whole")
