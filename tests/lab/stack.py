"""The real Pulumi engine, on a local backend with no account."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.lab import REPOSITORY, images, manual, release, tools
from tests.lab.cache import run
from tests.lab.sealed import SCRATCH
from tests.lab.waiting import eventually

EXECUTOR = {"image": images.AGENT, "replicas": 1}
UP = ("up", "--yes", "--skip-preview")


def _environment():
    home = SCRATCH / "pulumi"
    plugin = home / f"plugins/resource-kubernetes-v{tools.PROVIDER_VERSION}/pulumi-resource-kubernetes"
    if not plugin.exists():
        plugin.parent.mkdir(parents=True)
        plugin.symlink_to(tools.go_programs() / plugin.name)
    path = [folder for folder in os.environ["PATH"].split(":") if folder != str(tools.go_programs())]
    return os.environ | {
        "PATH": ":".join(path),
        "PULUMI_HOME": str(home),
        "PULUMI_BACKEND_URL": f"file://{home}",
        "PULUMI_CONFIG_PASSPHRASE": "",
        "PULUMI_SKIP_UPDATE_CHECK": "1",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
    }


class Stack:
    """A stack of the project in `folder`. By default that is the repository's, copied so that it stays clean."""

    def __init__(self, name, folder=None):
        self.name, self.folder = name, folder or SCRATCH / f"project-{name}"
        if folder is None:
            shutil.copytree(REPOSITORY / "infra", self.folder / "infra")
            shutil.copy(REPOSITORY / "Pulumi.yaml", self.folder)
            (self.folder / ".venv").symlink_to(Path(sys.prefix))
        self.variables = {}
        self.project = yaml.safe_load((self.folder / "Pulumi.yaml").read_text())["name"]
        self.file = self.folder / f"Pulumi.{name}.yaml"
        self.pulumi("stack", "init")

    def command(self, *arguments):
        return ["pulumi", *arguments, "--stack", self.name, "--non-interactive", "--color=never"]

    def pulumi(self, *arguments):
        return run(*self.command(*arguments), cwd=self.folder, env=_environment() | self.variables)

    def follow(self, place, instead=None):
        """Run the manual's commands under that heading on this stack, and answer Pulumi's questions with yes."""
        unattended = """pulumi() {
            case $1 in up | refresh) set -- "$@" --skip-preview ;; esac
            case $1 in up | refresh | cancel) set -- "$@" --yes ;; esac
            command pulumi "$@" --stack "$STACK" --non-interactive --color=never
        }
        """
        env = _environment() | self.variables | {"STACK": self.name}
        return run("bash", "-ec", unattended + manual.script(place, instead), cwd=self.folder, env=env)

    def configure(self, **config):
        """Replace the stack's config. The guard's image and a namespace named after the stack are the defaults."""
        config = {"image": images.GUARD, "namespace": self.name, **config}
        kept = yaml.safe_load(self.file.read_text())
        self.file.write_text(yaml.safe_dump({**kept, "config": {f"{self.project}:{k}": v for k, v in config.items()}}))

    def up(self, *options):
        print(time.strftime("%T"), "pulumi up", *options)  # to lay beside a flow's failures
        return self.pulumi(*UP, *options)

    def failed_up(self):
        """What Pulumi printed. An operator's mistake is never a traceback."""
        try:
            printed = self.up()
        except RuntimeError as error:
            assert "Traceback" not in str(error), str(error)
            return str(error)
        raise AssertionError(f"the update succeeded:\n{printed}")

    def interrupted_up(self, how, when):
        """Send Pulumi this signal, as a terminal or a CI runner would, once `when()` holds."""
        options = {"cwd": self.folder, "env": _environment(), "stdout": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen(self.command(*UP), **options) as pulumi:
            try:
                eventually(lambda: when() or pulumi.poll() is not None, pause=0.3)
                assert pulumi.poll() is None, "the update ended before it could be interrupted"
                os.killpg(pulumi.pid, how)
                assert pulumi.wait(timeout=60) != 0
            finally:
                pulumi.kill()

    @contextmanager
    def recording_nothing(self):
        """The worst that an interruption can do: the cluster has the change, and the stack's state does not."""
        state = self.folder / "earlier-state.json"
        self.pulumi("stack", "export", "--file", state)
        yield
        self.pulumi("stack", "import", "--file", state)

    @contextmanager
    def as_released(self, commit=release.LAST):
        """Run the released version's code on this stack."""
        self.variables = {"PYTHONPATH": str(release.source(commit))}
        try:
            yield
        finally:
            self.variables = {}

    def resources(self):
        return {each["urn"] for each in json.loads(self.pulumi("stack", "export"))["deployment"]["resources"]}

    def up_aloud(self):
        """Show each resource once it exists, and Pulumi's summary."""
        options = {"cwd": self.folder, "env": _environment(), "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(self.command(*UP, "--suppress-outputs"), **options) as pulumi:
            for line in pulumi.stdout:
                if " creating " not in line and not line.startswith("@"):
                    print(line, end="", file=sys.stderr, flush=True)
        if pulumi.returncode:
            raise RuntimeError(f"pulumi exited with {pulumi.returncode}")

    def destroy(self):
        return self.pulumi("destroy", "--yes", "--skip-preview")

    def outputs(self):
        return json.loads(self.pulumi("stack", "output", "--json"))
