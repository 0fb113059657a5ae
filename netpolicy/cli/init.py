"""`netpolicy init`."""

import json
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from netpolicy.cli.options import Json
from netpolicy.cli.output import show
from netpolicy.core.errors import GuardError

_DISTRIBUTION = "a2a-callback-guard"
_PROJECT = f"""name: {_DISTRIBUTION}
description: The egress guard for our A2A executors
runtime:
  name: python
  options:
    virtualenv: venv
"""
_NEXT = """
Next, in that folder:
  docker build --file Containerfile --tag IMAGE . && docker push IMAGE
  pulumi stack init prod
  pulumi config set image IMAGE
  pulumi up"""


def init(
    folder: Annotated[Path, typer.Argument(help="Made if it is missing. No file is overwritten.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write a Pulumi project that deploys the guard, with its Containerfile.

    \b
    Example: netpolicy init callback-guard
    """
    contents = {
        "Pulumi.yaml": _PROJECT,
        "__main__.py": "from infra.program import main\n\nmain()\n",
        "requirements.txt": f"{_requirement()}\n",
        "Containerfile": files(__package__).joinpath("project/Containerfile").read_text(),
        ".dockerignore": "*\n",
    }
    paths = {folder / name: text for name, text in contents.items()}
    if taken := [path for path in paths if path.exists()]:
        raise GuardError(f"{taken[0]} exists already; nothing was written")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in paths.items():
        path.write_text(text)
    show(as_json, {"files": list(map(str, paths))}, *map(str, paths), _NEXT)


def _requirement() -> str:
    """The very source that this command was installed from, as PEP 610 records it."""
    installed = distribution(_DISTRIBUTION)
    if not (record := installed.read_text("direct_url.json")):
        # The bare name could fetch a stranger's package from a public index.
        return f"# Put in the URL of your wheel or your clone.\n{_DISTRIBUTION}[infra] @ file:///path/to/the/package"
    origin = json.loads(record)
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    # pip 23.0, which Debian 12 ships, takes a git URL only with a host.
    return f"{_DISTRIBUTION}[infra] @ {url.replace('git+file:///', 'git+file://localhost/')}"
