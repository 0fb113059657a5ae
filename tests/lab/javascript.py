"""Node.js with the JOSE library `jose`, as a receiver that shares no code with ours."""

import os

from tests.lab import tools
from tests.lab.cache import cached, run

NODE, JOSE = "nodejs==22.13.0", "jose@6.3.1"


def _programs():
    return tools.conda("node", NODE) / "bin"


def install():
    """A folder in which `jose` can be imported."""
    programs = _programs()

    def download(folder):
        env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
        quietly = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", "--no-update-notifier")
        run(programs / "npm", "install", "--prefix", folder, *quietly, JOSE, env=env)

    return cached("jose", [JOSE], download, f"installing {JOSE}")


def node(module, **options):
    """Run the text of an ES module, and return what it printed."""
    return run(_programs() / "node", "--input-type=module", "--eval", module, cwd=install(), **options)
