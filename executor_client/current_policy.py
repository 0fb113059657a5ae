"""The policy in force, which follows its file.

The kubelet swaps a changed ConfigMap into running pods, so a new partner needs no restart. We read the file every
few seconds and compare its bytes. JSON that is cut off is invalid, and so is never adopted. YAML may be cut off and
still valid, so it counts only if it marks its end, or is a new file that has been left alone for as long.

Invariants: only a whole, valid file replaces the policy. The way out (resolver, gateway, proxy) is not followed,
because the pod's firewall keeps to the one that it was loaded with.
"""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from executor_client.core.report import logger
from netpolicy.core.document import PolicyError, read_document
from netpolicy.core.policy import POLICY_VARIABLE, TRIAL_FILE, Policy

POLL_SECONDS = 5

_MARKS_ITS_END = re.compile(rb"\A\s*\{|\n\.\.\.\s*\Z")


@dataclass
class _Reading:
    content: bytes = b""
    error: str | None = None
    inode: int = 0
    on_trial: bytes = b""
    """The content of TRIAL_FILE, if that lies beside it."""
    is_at_rest: bool = field(default=True, compare=False)


class CurrentPolicy:
    """Call it for the policy to judge by. One that was passed in never changes."""

    def __init__(self, fixed: Policy | None) -> None:
        named = os.environ.get(POLICY_VARIABLE) if fixed is None else None
        self._file = Path(named).absolute() if named else None
        self._seen = _read(self._file) if self._file else _Reading()  # first, so that a change in between is noticed
        self._inode = self._seen.inode
        self._policy = self._first = _with_trial(Policy.from_environment(), self._seen) if fixed is None else fixed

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
        found = _read(file)
        is_open_ended = not found.error and not _MARKS_ITS_END.search(found.content)
        if found == self._seen or (is_open_ended and not found.is_at_rest):
            return
        self._seen = found
        try:
            if found.error:
                raise PolicyError(found.error)
            policy = _with_trial(Policy.parse(read_document(found.content)), found)
            if is_open_ended and found.inode == self._inode:
                raise PolicyError("it was rewritten in place, and may be cut off; end it with a line `...`")
        except PolicyError as error:
            logger.error("keeping policy %s, because %s is now unusable: %s", self._policy.digest, file, error)
            return
        self._policy, self._inode = policy, found.inode
        logger.info("following policy %s", policy.digest)
        if any(getattr(policy, key) != getattr(self._first, key) for key in ("resolver", "gateway", "proxy")):
            logger.warning("policy %s has another way out; the old one is used until a restart", policy.digest)


def _with_trial(policy: Policy, found: _Reading) -> Policy:
    """A list on trial never takes the place of one that is enforced."""
    if policy.partners is not None or not found.on_trial:
        return policy
    return policy.model_copy(
        update={"partners": Policy.parse(read_document(found.on_trial)).partners, "enforce_partners": False}
    )


def _read(path: Path) -> _Reading:
    try:
        with path.open("rb") as file:
            content, status = file.read(), os.fstat(file.fileno())
    except OSError as error:
        return _Reading(error=error.strerror)
    on_trial = b""
    with suppress(OSError):
        on_trial = path.with_name(TRIAL_FILE).read_bytes()
    return _Reading(content, None, status.st_ino, on_trial, abs(time.time() - status.st_mtime) >= POLL_SECONDS)
