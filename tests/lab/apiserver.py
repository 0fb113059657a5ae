"""A second cluster that is an API server and nothing more: IPv4 alone."""

import json
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.lab import authority, tools
from tests.lab.network import own
from tests.lab.waiting import eventually

ADDRESS = "35.200.9.9"
SERVICE_RANGE = "34.119.0.0/20"


@contextmanager
def running_api_server(*options, emulating=None):
    """Yields the path of a kubeconfig whose cluster, user and context are all called `other`.

    `emulating` names a version before 1.34.
    """
    own(ADDRESS)
    programs, token, serving = tools.cluster_programs() / "bin", secrets.token_hex(), authority.issue(ADDRESS)
    cluster = {"server": f"https://{ADDRESS}:7443", "certificate-authority": str(authority.certificate())}
    entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "other", "user": "other"}}
    lists = {f"{kind}s": [{"name": "other", kind: entry}] for kind, entry in entries.items()}
    files = {
        "kubeconfig": json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "other", **lists}),
        "api.pem": serving.private_key_and_cert_chain_pem.bytes().decode(),
        "accounts.key": serving.private_key_pem.bytes().decode(),
        "tokens": f"{token},admin,1,system:masters",
    }
    etcd = "http://127.0.0.1:2379"
    server = [programs / "kube-apiserver", f"--emulated-version={emulating}"] if emulating else tools.api_server()
    commands = [
        [programs / "etcd", "--data-dir=etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"],
        [
            *server,
            *(f"--etcd-servers={etcd}", f"--service-cluster-ip-range={SERVICE_RANGE}"),
            *(f"--bind-address={ADDRESS}", f"--advertise-address={ADDRESS}", "--secure-port=7443"),
            *("--tls-cert-file=api.pem", "--tls-private-key-file=api.pem", "--token-auth-file=tokens"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *("--service-account-issuer=https://other", "--disable-admission-plugins=ServiceAccount"),
            *options,
        ],
    ]
    with tempfile.TemporaryDirectory(dir="/run") as folder, ExitStack() as running:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        for command in commands:
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            running.enter_context(process)
            running.callback(process.kill)
        ask = [programs / "kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", "get", "service", "kubernetes"]
        eventually(lambda: subprocess.run(ask, cwd=folder, capture_output=True).returncode == 0, pause=0.5)
        yield Path(folder, "kubeconfig")
