"""User namespaces and mounts, which Python 3.11 has no calls for."""

import ctypes
import os
import time
from pathlib import Path

from netpolicy.core.errors import GuardError

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND_WITH_ALL_BELOW = 0x1000 | 0x4000
_NO_USER_NAMESPACES = (
    "user namespaces are turned off here; set the sysctls user.max_user_namespaces above 0 and, where they exist, "
    "kernel.unprivileged_userns_clone to 1 and kernel.apparmor_restrict_unprivileged_userns to 0"
)
_libc = ctypes.CDLL(None, use_errno=True)


class Identity:
    """Our user and group ids, as the host knows them."""

    def __init__(self) -> None:
        self._is_root = os.geteuid() == 0
        self._ids = {"uid": os.geteuid(), "gid": os.getegid()}

    def become_owner(self) -> None:
        """Be root of a new user namespace with mounts of its own, and so own the namespaces that we make next."""
        try:
            self._enter("0 {} 1")
            own_mounts()
        except OSError:
            raise GuardError(_NO_USER_NAMESPACES) from None

    def become_guest(self) -> None:
        """Take the ids back, in a user namespace below. No capability held there counts for what the owner made."""
        self._enter("{} 0 1")

    def _enter(self, template: str) -> None:
        maps = {"setgroups": "deny"} | {f"{kind}_map": template.format(own) for kind, own in self._ids.items()}
        if self._is_root:  # who must go on reading everybody's files, and changing to other users
            maps = {name: _unchanged(name) for name in ("uid_map", "gid_map")}
        _enter_user_namespace(maps)


def own_mounts() -> None:
    """From now on, this thread's mounts are seen by no process but those that it starts."""
    _require(_libc.unshare(_NEW_MOUNTS), "a mount namespace")


def mount_empty(folder: Path) -> None:
    _require(_libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755"), folder)


def bind(source: Path, target: Path) -> None:
    _require(_libc.mount(bytes(source), bytes(target), None, _BIND_WITH_ALL_BELOW, None), target)


def _unchanged(name: str) -> str:
    ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
    return "".join(f"{first} {first} {count}\n" for first, _, count in ranges)


def _enter_user_namespace(maps: dict[str, str]) -> None:
    """Only a process that stays outside may map more than its own id, so a child writes the maps."""
    while len(list(Path("/proc/self/task").iterdir())) > 1:  # a thread that was joined takes a moment to go
        time.sleep(0.001)
    ours, (waiting, entered) = Path("/proc/self").resolve(), os.pipe()
    if not (writer := os.fork()):
        failed = True
        try:
            os.close(entered)
            os.read(waiting, 1)
            for name, text in maps.items():
                (ours / name).write_text(text)
            failed = False
        finally:
            os._exit(failed)
    try:
        _require(_libc.unshare(_NEW_USERS), "a user namespace")
    finally:
        os.close(entered)
        os.close(waiting)
        _, status = os.waitpid(writer, 0)
    if status:
        raise PermissionError("the ids of a user namespace cannot be mapped")


def _require(result: int, subject: object) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(subject))
