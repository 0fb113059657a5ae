"""The files that the command sees differently: its policy, how it finds names, and the sockets that it must not find.

A daemon behind a Unix socket opens connections, looks names up or starts programs outside every network rule.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from netpolicy.core.policy import Policy
from netpolicy.host.linux import bind, mount_empty
from netpolicy.render.manifests.pod_config import clients_files
from netpolicy.render.pod.aliases import alias_names

_RUN = Path("/run")
FOLDER = _RUN / "netpolicy"

_CONTAINERS = ("docker*", "containerd*", "podman", "crio", "buildkit")
_SERVICE_MANAGER = ("systemd/private", "systemd/io.systemd.*")
_OF_THE_HOST = (*_CONTAINERS, *_SERVICE_MANAGER, "nscd", "dbus", "systemd/resolve", "avahi-daemon", "snapd*")
_HIDDEN = (FOLDER.name, *_OF_THE_HOST, *(f"user/*/{each}" for each in (*_CONTAINERS, *_SERVICE_MANAGER, "bus")))
_COVERED = ("resolv.conf", "hosts")


def hide_sockets() -> None:
    """/run is built anew from all else that it holds. A mount over a socket would miss one that is made later."""
    original = os.open(_RUN, os.O_PATH)
    mount_empty(_RUN)
    _mirror(Path(f"/proc/self/fd/{original}"), _RUN, _HIDDEN)
    os.close(original)
    FOLDER.mkdir()


def write_files(policy: Policy) -> None:
    aliases = "".join(f"{address} {' '.join(names)}\n" for address, names in alias_names(policy).items())
    files = {"resolv.conf": f"nameserver {policy.resolver[0]}\n", **clients_files(policy)}
    for name, text in (files | {"hosts": aliases + Path("/etc/hosts").read_text(errors="replace")}).items():
        (FOLDER / name).write_text(text)
        (FOLDER / name).chmod(0o444)
    FOLDER.chmod(0o755)
    cover_files()


def cover_files() -> None:
    """To be repeated. When the host replaces such a file, as a DHCP client does, our mount goes with the old one."""
    for name in _COVERED:
        target = Path("/etc", name).resolve()
        if not target.exists():  # a link into a folder that is hidden
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        if not target.samefile(FOLDER / name):
            bind(FOLDER / name, target)


def _mirror(source: Path, copy: Path, hidden: Sequence[str]) -> None:
    for entry in source.iterdir():
        below = [rest for first, _, rest in (each.partition("/") for each in hidden) if fnmatch(entry.name, first)]
        if "" not in below:
            with suppress(FileNotFoundError, PermissionError):  # it has just gone, or is another user's
                _mirror_entry(entry, copy / entry.name, below)


def _mirror_entry(entry: Path, copy: Path, hidden: Sequence[str]) -> None:
    if entry.is_symlink():
        copy.symlink_to(entry.readlink())
    elif not entry.is_dir():
        copy.touch()
        bind(entry, copy)
    elif not hidden:
        copy.mkdir()
        bind(entry, copy)
    else:
        copy.mkdir()
        _mirror(entry, copy, hidden)
        shutil.copymode(entry, copy)
        with suppress(OSError):  # an ordinary user's namespace has no other owner
            os.chown(copy, entry.stat().st_uid, entry.stat().st_gid)
