"""The released versions, taken from git history: their code, their command, and an agent with their client."""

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

LAST, FIRST = "b70aec7", "c482940"
AGENT = "lab.test/agent:released"


@functools.cache
def _unpacked(commit):
    done = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"this clone lacks the released commit {commit}; run git fetch --unshallow")
    folder = tempfile.TemporaryDirectory()
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder.name)
    return folder


def source(commit=LAST):
    return Path(_unpacked(commit).name)


def python(*arguments, commit=LAST, **options):
    """What a Python prints that imports the released packages."""
    folder = source(commit)
    return run(sys.executable, *arguments, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, **options)
