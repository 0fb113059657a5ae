"""Talks to a running `replica.py`."""

import asyncio
import json
from collections import Counter

from executor_client.core.headers import DELIVERY_ID


class Replica:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    async def ask(self, *command):
        self.process.stdin.write(json.dumps(command).encode() + b"\n")
        return await self.hear()

    async def hear(self):
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), 300))

    async def terminate(self):
        self.process.terminate()
        assert await self.hear() == "draining"

    async def drained(self):
        """The reports of its whole life."""
        left, reports = await self.hear()
        assert (left, await self.process.wait()) == (0, 0)
        return Counter(reports)


def delivery_id(request):
    return request.headers[DELIVERY_ID.decode().lower()]
