import os
import subprocess

import pytest

from tests.lab import tools


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a script in an empty folder that is also the home, with kubectl and that folder on the PATH."""
    path = f"{tmp_path}:{os.environ['PATH']}:{tools.cluster_programs() / 'bin'}"
    monkeypatch.chdir(tmp_path)

    def run(script, given=None, *, fails=False):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "HELM_"))}
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        env |= {"HOME": str(tmp_path), "PATH": path}
        done = subprocess.run(command, input=given, env=env, capture_output=True, text=True, timeout=240)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    return run
