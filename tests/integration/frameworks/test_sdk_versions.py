"""What has to run beside another a2a-sdk than the one that the main environment has."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.lab import REPOSITORY, frameworks
from tests.lab.cache import run

CASES = Path(__file__).with_name("sdk_0_3")


@pytest.mark.parametrize("version", [None, frameworks.LOWEST_0_3], ids=["newest", "lowest"])
def test_the_adapter_for_0_3(version, tmp_path):
    options = ["-q", "--override-ini=python_files=*_cases.py", f"--confcutdir={CASES}", f"--basetemp={tmp_path}"]
    python = frameworks.python("strands")
    assert " passed" in run(python, "-m", "pytest", *options, CASES, env=frameworks.variables(version), cwd=REPOSITORY)


def test_the_adapter_for_0_3_has_the_right_types():
    """`make lint` leaves this package out, since it would judge it by the types of a2a-sdk 1.x."""
    options = ["--python-executable", frameworks.python("strands"), "--cache-dir=.mypy_cache/sdk_0_3"]
    files = sorted(REPOSITORY.glob("executor_client/a2a/sdk_0_3/*.py"))
    files += [REPOSITORY / f"executor_client/a2a/{each}.py" for each in ("configs", "guard", "redaction", "tracker")]
    printed = run(sys.executable, "-m", "mypy", "--follow-imports=silent", *options, *files, cwd=REPOSITORY)
    assert f"no issues found in {len(files)} source files" in printed


@pytest.mark.parametrize("version", frameworks.UNSUPPORTED)
def test_an_unsupported_sdk_is_told_which_are_supported(version):
    command = [sys.executable, "-c", "from executor_client.a2a import PushGuard"]
    error = subprocess.run(command, env=frameworks.variables(version), capture_output=True, text=True).stderr
    assert error.splitlines()[-1] == (
        f"ImportError: PushGuard does not support a2a-sdk {version}; install 'a2a-sdk>=1.4.1,<2', "
        f"or 'a2a-sdk>={frameworks.LOWEST_0_3},<0.4' if your framework needs 0.3"
    )


@pytest.mark.parametrize(
    ("framework", "version"),
    [("strands", None), ("adk", None), *(("adk", version) for version in frameworks.UNSUPPORTED)],
)
def test_installing_the_project_would_change_nothing_that_a_framework_has(framework, version):
    """Without an index, pip succeeds only if what is installed will do."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["a2a"]
    pip = [sys.executable, "-m", "pip", f"--python={frameworks.python(framework)}", "install", "--dry-run"]
    printed = run(*pip, "--no-index", "--no-deps", *wanted, env=frameworks.variables(version))
    assert printed.count("Requirement already satisfied") == len(wanted)
