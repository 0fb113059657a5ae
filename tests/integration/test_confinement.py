"""The lab starts Cilium only where it cannot change the machine. No test here starts it."""

import subprocess
import sys

import pytest

from tests.lab import REPOSITORY, confinement

CHECK = """import subprocess, sys
from tests.lab import confinement
confinement.confine()
confinement.require_confined()
subprocess.run(sys.argv[1:], check=True)
confinement.require_confined()"""


@pytest.mark.parametrize(
    ("undoing", "complaint"),
    [
        ("umount /proc/sys/kernel/unprivileged_bpf_disabled", "unprivileged_bpf_disabled is not shadowed"),
        ("mount -o remount,bind,rw /proc/sys", "are writable"),
        ("umount /sys/fs/bpf", "/sys/fs/bpf is not the lab's own"),
        ("mount -t tmpfs none /sys/fs/cgroup", "is not a cgroup v2 of the lab's own"),
    ],
)
def test_each_gap_is_noticed(undoing, complaint):
    lab = [sys.executable, "-m", "tests.lab", "--bare", "python", "-c", CHECK, *undoing.split()]
    done = subprocess.run(lab, cwd=REPOSITORY, capture_output=True, text=True)
    assert "line 6" in done.stderr  # so the check before it passed
    assert complaint in done.stderr.splitlines()[-1]


def test_a_lab_that_is_not_confined_is_refused():
    with pytest.raises(RuntimeError, match="Cilium is not started"):
        confinement.require_confined()
