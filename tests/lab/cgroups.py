"""Control groups of the lab's own, so that its node sees no others. Both v1 and v2."""

import ctypes
import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.lab.cache import run, say

ROOT = Path("/sys/fs/cgroup")
CLONE_NEWCGROUP = 0x02000000
# systemd turns the controller on while a user is logged in. The lab changes no setting of the machine, so it does not.
NO_CPU_CONTROLLER = (
    "the cgroup controller cpu is off, so no pod can start: "
    "run this from a login session, or under systemd-run --scope --property=Delegate=yes"
)


def _only_v2():
    return (ROOT / "cgroup.controllers").exists()


def unified():
    """Where the v2 hierarchy is mounted."""
    return ROOT if _only_v2() else ROOT / "unified"


def holds_the_lab_alone(group):
    """The machine's root has no cgroup.events. A process outside the lab is listed as 0, and `unshare` is one."""
    members = [pid for procs in group.rglob("cgroup.procs") for pid in procs.read_text().split()]
    return (group / "cgroup.events").exists() and members.count("0") <= 1


def _hierarchies():
    """Each hierarchy's mount point, its controllers ("" for v2), and our group in it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        mount = ROOT / (controllers.removeprefix("name=") or "unified")
        if mount.exists():
            yield mount, controllers, group


def _enter_namespace():
    """Make this process's groups the roots of a new cgroup namespace. os.unshare needs Python 3.12."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWCGROUP):
        raise OSError(ctypes.get_errno(), "cannot make a cgroup namespace")


@contextmanager
def fresh():
    """Outside: make the groups, yield a function that makes them its caller's roots, and remove them afterwards."""
    name = f"a2a-lab-{os.getpid()}"
    # In v2 a group with processes cannot hand controllers down, so ours goes beside systemd's slices.
    groups = [ROOT / name] if _only_v2() else [Path(f"{mount}{group}") / name for mount, _, group in _hierarchies()]
    if _only_v2() and "cpu" not in (ROOT / "cgroup.subtree_control").read_text().split():
        say(NO_CPU_CONTROLLER)

    def join():
        for group in groups:
            (group / "cgroup.procs").write_text("0")
        _enter_namespace()
        if _only_v2():  # the lab's root must be empty too, and `unshare` cannot be moved from inside its PID namespace
            leaf = ROOT / name / "lab"
            leaf.mkdir()
            (leaf / "cgroup.procs").write_text("0")

    try:
        for group in groups:
            group.mkdir()
            if not _only_v2() and (group / "cpuset.cpus").exists():
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (group / setting).write_text((group.parent / setting).read_text())
        yield join
    finally:
        _remove(groups)


def _remove(groups):
    deadline = time.monotonic() + 30
    while left := [group for group in groups if group.exists()]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"processes are still running in {left[0]}")
        for group in left:
            for folder, _, _ in os.walk(group, topdown=False):
                with suppress(OSError):  # busy until its last process has gone
                    Path(folder).rmdir()
        time.sleep(0.05)


def remount():
    """Inside: show the lab's own sysfs, with its groups as the roots."""
    only_v2, hierarchies = _only_v2(), list(_hierarchies())
    run("mount", "-t", "sysfs", "none", "/sys")
    if only_v2:
        run("mount", "-t", "cgroup2", "none", ROOT)
        available = (ROOT / "cgroup.controllers").read_text().split()
        (ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))
        return
    run("mount", "-t", "tmpfs", "none", ROOT)
    for mount, controllers, _ in hierarchies:
        mount.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        run("mount", *(["-t", "cgroup", "-o", options] if controllers else ["-t", "cgroup2"]), "none", mount)
