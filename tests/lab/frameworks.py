"""An environment for each agent framework, since they need different versions of a2a-sdk.

Only libraries are installed. The project's own code is imported from the checkout. To renew an environment's pins, run
`uv pip compile NAME.in --python-version 3.11 --no-header --no-annotate -o NAME.txt` in tests/lab/pins.
"""

import os
import sys

from tests.lab import REPOSITORY
from tests.lab.cache import cached, run

PINS = REPOSITORY / "tests/lab/pins"
LOWEST_0_3 = "0.3.7"
UNSUPPORTED = ("0.3.6", "1.3.0")


def _pip_install(*arguments):
    run(sys.executable, "-m", "uv", "pip", "install", "--no-deps", *arguments)


def python(framework):
    """The interpreter of "strands", which has a2a-sdk 0.3 and pytest, of "adk", or of "tools" that agents run."""
    pins = PINS / f"{framework}.txt"

    def build(folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        _pip_install("--python", folder / "bin/python", "--requirement", pins)

    return cached(framework, [pins, sys.version], build, f"installing {framework}") / "bin/python"


def sdk(version):
    """A folder with just this version of a2a-sdk."""

    def build(folder):
        _pip_install("--python", sys.executable, "--target", folder, f"a2a-sdk=={version}")

    return cached(f"a2a-sdk-{version}", [version], build, f"installing a2a-sdk {version}")


def variables(sdk_version=None):
    """For a process in one of the environments, with another version of the SDK in front of its own if one is named."""
    path = [REPOSITORY, *([sdk(sdk_version)] if sdk_version else [])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}


def install():
    for framework in ("strands", "adk", "tools"):
        python(framework)
    for version in (LOWEST_0_3, *UNSUPPORTED):
        sdk(version)
