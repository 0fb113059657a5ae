"""The CronJob's rights and code, and how it finds its cluster."""

import base64
import subprocess
import sys

import pytest
from kubernetes.config import incluster_config

from infra.config import StackConfig
from netpolicy import PolicyError
from netpolicy.cluster.api import Cluster
from netpolicy.core.errors import GuardError
from netpolicy.render.manifests import schedule


def test_no_account_of_the_guarded_namespace_is_bound():
    subjects = [subject for each in schedule.surroundings("agents", [443]) for subject in each.get("subjects", ())]
    assert [subject["namespace"] for subject in subjects] == ["agents-guard"] * 3


def test_the_archive_is_all_the_code_that_the_job_needs(tmp_path):
    [packed] = schedule.code("agents")["binaryData"].values()
    (tmp_path / "code.zip").write_bytes(base64.b64decode(packed))
    program = """import sys
sys.path.insert(0, "code.zip")
sys.modules.update(dict.fromkeys(["dns", "httpx", "pulumi", "pyroute2", "rich", "typer", "aiohttp"]))
from netpolicy.verify import scheduled, session
from netpolicy import Policy
from netpolicy.render import guard
from netpolicy.render.manifests.objects import manifests
session.Session(len, str)
manifests(guard.Guard.for_review(Policy(), "agents", "guard:1"))
print(scheduled.__file__)"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == "code.zip/netpolicy/verify/scheduled.py\n"


def test_a_schedule_needs_a_receiver():
    with pytest.raises(PolicyError, match="verify_schedule: needs callback_url"):
        StackConfig.parse({"image": "guard:1", "verify_schedule": "@hourly"}).policy()


def test_a_pods_account_is_used_only_where_no_kubeconfig_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    for name, value in {"HOME": tmp_path, "KUBERNETES_SERVICE_HOST": "fd00::1", "KUBERNETES_SERVICE_PORT": 443}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    with pytest.raises(GuardError, match="this pod's ServiceAccount cannot be used"):
        Cluster()
    for name in ("token", "ca.crt"):
        (tmp_path / name).write_text("text")
    assert Cluster().host == "fd00::1"
    with pytest.raises(GuardError, match="there is none at"):
        Cluster(str(tmp_path / "misspelt"))
