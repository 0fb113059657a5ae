"""The package as a stranger gets it, in a folder outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.lab import REPOSITORY, tools
from tests.lab.cache import run
from tests.lab.stack import Stack
from tests.lab.world import CALLBACK_URL

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tools.wheelhouse()))
    monkeypatch.setenv("PIP_COMPILE", "0")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    for command in ("init", "add .", "-c user.name=lab -c user.email=lab@lab.test commit --message=tree"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}", cwd=repository)
    return next(folder.iterdir())


def install(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", f"--python={folder}/bin/python", "install", requirement)
    return folder / "bin"


def test_the_base_install_is_typed_licensed_and_thin(wheel, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"{package}/py.typed" for package in ("executor_client", "infra", "netpolicy")} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)

    programs = install(tmp_path / "venv", wheel)
    frozen = run(sys.executable, "-m", "pip", f"--python={programs}/python", "freeze").lower()
    installed = {line.partition("==")[0] for line in frozen.splitlines()}
    assert installed & {"httpx", "pulumi", "pyroute2", "pytest", "a2a-sdk", "sqlalchemy"} == {"httpx"}

    def errors(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    assert errors(programs / "python", "-c", "import executor_client, executor_client.testing") == ""
    advice = "in a clone of a2a-callback-guard, run pip install"
    assert errors(programs / "netpolicy") == f"netpolicy: typer is missing; {advice} '.[infra]'\n"
    extras = {"executor_client.a2a": "a2a", "executor_client.sql": "sql", "executor_client.signing": "signing"}
    for module, extra in (extras | {"infra": "infra", "netpolicy.verify.suite": "verify"}).items():
        assert errors(programs / "python", "-c", f"import {module}").endswith(f"{advice} '.[{extra}]'\n")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_writes_a_project_that_deploys(wheel, repository, tmp_path, source):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    programs = install(tmp_path / "venv", f"a2a-callback-guard[infra] @ {url}")
    assert "Example: " in run(programs / "netpolicy", "verify", "--help")
    run(programs / "netpolicy", "init", "project", cwd=tmp_path)
    assert (tmp_path / "project/Containerfile").read_text() == (REPOSITORY / "Containerfile").read_text()

    stack = Stack(source, tmp_path / "project")
    stack.configure(callback_url=CALLBACK_URL)
    assert "the guard holds" in stack.up()
    stack.destroy()
