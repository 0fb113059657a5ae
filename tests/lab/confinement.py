"""What keeps Cilium away from the machine. It sets kernel parameters as it starts, and one can never be set back."""

import os
import tempfile
from pathlib import Path

from tests.lab import cgroups
from tests.lab.cache import run
from tests.lab.sealed import SCRATCH, is_sealed, shadow

SETTINGS, BPF = Path("/proc/sys"), Path("/sys/fs/bpf")
# Cilium insists on writing these two. It gets private files, which start at the other value.
SHADOWED = {"kernel/unprivileged_bpf_disabled": 0, "kernel/timer_migration": 1}
WITHOUT_MODULES = ("setpriv", "--bounding-set=-sys_module", "--inh-caps=-sys_module")
_CAP_SYS_MODULE = 16
_THE_LABS_OWN = ("hostname", "ns_last_pid")  # these belong to its namespaces, and change


def confine():
    """For the rest of this lab. /proc/sys/net stays writable: it shows the settings of the reader's namespace."""
    assert is_sealed(), "run this through python -m tests.lab"
    for folder in (SETTINGS, SETTINGS / "net"):
        run("mount", "--bind", folder, folder)
    for name, value in SHADOWED.items():
        shadow(SETTINGS / name, f"{value}\n")
    run("mount", "-t", "bpf", "none", BPF)
    for folder in (SETTINGS, "/sys"):
        run("mount", "-o", "remount,bind,ro", folder)


def require_confined():
    """Looks at what is so, and not at whether `confine` was called."""
    if gaps := list(_gaps()):
        raise RuntimeError(f"Cilium is not started, since it could change this machine: {'; '.join(gaps)}")


def _gaps():
    if not is_sealed():
        yield "this is not the sealed lab"
        return
    private = SCRATCH.stat().st_dev
    yield from (f"{name} is not shadowed" for name in SHADOWED if (SETTINGS / name).stat().st_dev != private)
    if writable := [path for path in _machine_wide(SETTINGS) if path.stat().st_dev != private and _is_writable(path)]:
        yield f"{len(writable)} settings such as {writable[0]} are writable"
    if _is_writable(Path("/sys")):
        yield "/sys is writable"
    # The lab has a sysfs of its own, so whatever is mounted there was mounted inside the lab.
    if not BPF.is_mount():
        yield f"{BPF} is not the lab's own"
    if not cgroups.holds_the_lab_alone(cgroups.unified()):
        yield f"{cgroups.unified()} is not a cgroup v2 of the lab's own"
    bounding_set = run(*WITHOUT_MODULES, "grep", "CapBnd", "/proc/self/status").split()[1]
    if int(bounding_set, 16) >> _CAP_SYS_MODULE & 1:
        yield "it could load kernel modules"


def _is_writable(path):
    return not os.statvfs(path).f_flag & os.ST_RDONLY


def _machine_wide(settings):
    for folder, inner, names in os.walk(settings):
        inner[:] = [name for name in inner if name not in ("net", "binfmt_misc")]  # the second is a mount point
        yield from (Path(folder, name) for name in names)


def machines_settings():
    """The true values of all that root may read and write, through a read-only /proc that has no shadows."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as proc:
        run("mount", "-t", "proc", "-o", "ro", "none", proc)
        try:
            settings = Path(proc, "sys")
            paths = [path for path in _machine_wide(settings) if path.stat().st_mode & 0o644 == 0o644]
            return {
                str(path.relative_to(settings)): path.read_text() for path in paths if path.name not in _THE_LABS_OWN
            }
        finally:
            run("umount", proc)
