"""The policy in force, which follows its file.

The kubelet swaps a changed ConfigMap into running pods, so a new partner needs no restart. We read the file every
few seconds and compare its bytes, which works however it was replaced. A file that is rewritten in place may be
cut off and still valid, so a change counts only once the file has been left alone for as long.

Invariants: only a whole, valid file replaces the policy. The way out (resolver, gateway, proxy) is not followed,
because the pod's firewall keeps to the one that it was loaded with.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from executor_client.core.report import logger
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import POLICY_VARIABLE, Policy

POLL_SECONDS = 5


class CurrentPolicy:
    """Call it for the policy to judge by. One that was passed in never changes."""

    def __init__(self, fixed: Policy | None) -> None:
        named = os.environ.get(POLICY_VARIABLE) if fixed is None else None
        self._file = Path(named).absolute() if named else None
        self._content = self._seen = self._read()  # before loading, so that a change in between is noticed
        self._policy = self._first = Policy.from_environment() if fixed is None else fixed

    def __call__(self) -> Policy:
        return self._policy

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        if self._file is None:
            yield
            return
        polling = asyncio.create_task(self._poll(self._file))
        try:
            yield
        finally:
            polling.cancel()
            await asyncio.wait([polling])

    async def _poll(self, file: Path) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self._reload, file)  # a large policy takes seconds to parse

    def _reload(self, file: Path) -> None:
        seen, self._seen = self._seen, self._read()
        if self._seen == self._content or not (self._seen == seen or _is_at_rest(file)):
            return
        self._content = self._seen
        try:
            policy = Policy.load(file)
        except PolicyError as error:
            logger.error("keeping policy %s, because its file is now unusable: %s", self._policy.digest, error)
            return
        if self._read() != self._content:  # a writer began meanwhile
            self._content = None
            return
        self._policy = policy
        logger.info("following policy %s", policy.digest)
        if any(getattr(policy, key) != getattr(self._first, key) for key in ("resolver", "gateway", "proxy")):
            logger.warning("policy %s has another way out; the old one is used until a restart", policy.digest)

    def _read(self) -> bytes | None:
        with suppress(OSError):  # loading it will give the reason
            return self._file.read_bytes() if self._file else None
        return None


def _is_at_rest(file: Path) -> bool:
    with suppress(OSError):
        return time.time() - file.stat().st_mtime >= POLL_SECONDS
    return False
