"""The released version, taken from git history: its code, its command, and an agent with its client."""

import functools
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.lab import REPOSITORY
from tests.lab.cache import run

COMMIT = "b70aec7"
AGENT = "lab.test/agent:released"


@functools.cache
def _unpacked():
    done = subprocess.run(["git", "archive", COMMIT], cwd=REPOSITORY, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"this clone lacks the released commit {COMMIT}; run git fetch --unshallow")
    folder = tempfile.TemporaryDirectory()
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder.name)
    return folder


def source():
    return Path(_unpacked().name)


def python(*arguments, **options):
    """What a Python prints that imports the released packages."""
    return run(sys.executable, *arguments, cwd=source(), env=os.environ | {"PYTHONPATH": str(source())}, **options)
