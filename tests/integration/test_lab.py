"""The lab has no way out, and leaves nothing behind. Here a lab runs inside the lab."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import REPOSITORY
from tests.lab.virtual_machine import run_on_cgroup_v2

LAB = [sys.executable, "-m", "tests.lab", "--bare"]


def leftovers():
    sleepers = [file for file in Path("/proc").glob("[0-9]*/cmdline") if file.read_bytes() == b"sleep\x004242\x00"]
    return sleepers + list(Path("/sys/fs/cgroup").glob("**/a2a-lab-*"))


def test_its_only_link_is_loopback():
    assert subprocess.check_output([*LAB, "ls", "/sys/class/net"], cwd=REPOSITORY) == b"lo\n"


@pytest.mark.parametrize(
    ("ending", "stop", "code"),
    [("exit 0", None, 0), ("exit 3", None, 3), ("wait", signal.SIGINT, 130), ("wait", signal.SIGTERM, 130)],
)
def test_nothing_outlives_it(ending, stop, code):
    command = [*LAB, "sh", "-c", f"setsid sleep 4242 & echo started; read line; {ending}"]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lab:
        assert lab.stdout.readline() == b"started\n"
        assert leftovers()
        lab.stdin.close()
        if stop:
            lab.send_signal(stop)
        try:
            lab.wait(timeout=60)
        finally:
            lab.kill()
    assert (lab.returncode, leftovers()) == (code, [])


def test_it_starts_nests_and_cleans_up_on_cgroup_v2_alone():
    """A lab inside a lab gets only the controllers that the outer one hands down, as the node's pods do."""
    show_controllers = shlex.join([*LAB, *LAB, "cat", "/sys/fs/cgroup/cgroup.subtree_control"])
    printed = run_on_cgroup_v2("sh", "-c", f"{show_controllers} && find /sys/fs/cgroup -name 'a2a-lab-*'")
    assert printed == "cpu memory pids\n"
