"""The lab's container images, as archives that containerd can import. No registry is involved."""

import hashlib
import io
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.lab import LOCK, REPOSITORY, authority, tools
from tests.lab.cache import cached, run

GUARD, AGENT, BARE, SERVICES = (f"lab.test/{name}:1" for name in ("guard", "agent", "bare", "services"))
NEXT_GUARD = "lab.test/guard:2"  # the same image under another tag
_FOR_THE_IMAGE = ("--python-version=3.13", "--only-binary=:all:", "--constraint", LOCK)


def _build(archive, tag, containerfile, context, base, *more):
    with tempfile.TemporaryDirectory() as storage:
        buildah = ["buildah", "--root", f"{storage}/root", "--runroot", f"{storage}/run", "--storage-driver", "vfs"]
        options = ["--isolation", "chroot", "--pull-never", "--build-arg", f"BASE={base}", "--tag", tag]
        run(*buildah, "build", *options, *more, "--file", "-", context, input=containerfile)
        run(*buildah, "push", tag, f"docker-archive:{archive}:{tag}")


def _base():
    """Stands in for debian:trixie-slim, and trusts the lab's authority."""

    suite = "trixie"

    def build(folder):
        trust = "/usr/local/share/ca-certificates"
        run("mmdebstrap", "--variant=minbase", "--dpkgopt=path-exclude=/usr/share/doc/*", suite, folder / "root.tar")
        shutil.copy(authority.certificate(), folder / "lab.crt")
        steps = f"FROM scratch\nADD root.tar /\nCOPY lab.crt {trust}/\nENV PATH=/usr/sbin:/usr/bin:/sbin:/bin\n"
        _build(folder / "image.tar", "lab.test/base:1", steps, folder, "")
        (folder / "root.tar").unlink()

    return cached("base-image", [suite, authority.certificate()], build, f"making Debian {suite}'s image") / "image.tar"


def _image(name, tag, containerfile, base, pins=(), fill=lambda context: None):
    def build(folder):
        with tempfile.TemporaryDirectory() as context:
            fill(Path(context))
            _build(folder / "image.tar", tag, containerfile, context, f"docker-archive:{base}")

    return cached(f"{name}-image", [containerfile, str(base), *pins], build, f"building the {name} image") / "image.tar"


def guard():
    """Its pip finds the locked versions in a folder, since a build knows nothing of this machine's package index."""
    containerfile, base = (REPOSITORY / "Containerfile").read_text(), _base()

    def build(folder):
        with tempfile.TemporaryDirectory() as context:
            run(sys.executable, "-m", "pip", "download", *_FOR_THE_IMAGE, "--dest", context, "idna", "kubernetes")
            (Path(context) / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /root/.pip\n")
            wheels = f"--volume={context}:/root/.pip:ro"
            _build(folder / "image.tar", GUARD, containerfile, context, f"docker-archive:{base}", wheels)

    return cached("guard-image", [containerfile, str(base), LOCK], build, "building the guard image") / "image.tar"


def bare():
    """An image with `sleep` and no shell or Python. It is also the node's pause image."""
    files = ("/usr/bin/sleep", "/lib/x86_64-linux-gnu/libc.so.6", "/lib64/ld-linux-x86-64.so.2")
    steps = "".join(f"COPY --from=base {file} {file}\n" for file in files)
    containerfile = f'ARG BASE\nFROM $BASE AS base\nFROM scratch\n{steps}USER 65532\nCMD ["{files[0]}", "infinity"]\n'
    return _image("bare", BARE, containerfile, _base())


def services():
    """Redis and CoreDNS."""
    containerfile = """ARG BASE
FROM $BASE
RUN apt-get update && apt-get install --yes --no-install-recommends redis-server && rm -rf /var/lib/apt/lists/*
COPY coredns /
USER 65532
"""
    coredns = tools.conda("coredns", "coredns==1.8.4") / "bin/coredns"
    return _image("services", SERVICES, containerfile, _base(), [str(coredns)], lambda to: shutil.copy(coredns, to))


def agent_libraries():
    """The example agent's image, but for the project's own code, which changes too often to be cached."""

    def install(context):
        wanted = [f"{REPOSITORY}[a2a,sql]", "a2a-sdk[http-server]", "uvicorn"]
        run(sys.executable, "-m", "pip", "install", *_FOR_THE_IMAGE, "--target", context / "libraries", *wanted)
        for ours in ("executor_client", "infra", "netpolicy"):
            shutil.rmtree(context / "libraries" / ours)

    containerfile = """ARG BASE
FROM $BASE
USER 0
RUN apt-get update && apt-get install --yes --no-install-recommends curl && rm -rf /var/lib/apt/lists/*
COPY libraries /opt/libraries
ENV PYTHONPATH=/opt/project:/opt/libraries
USER 65532
CMD ["python3", "/opt/project/examples/agent/agent.py"]
"""
    return _image("agent", "lab.test/agent-libraries:1", containerfile, guard(), [LOCK], install)


def agent(archive, source=REPOSITORY, tag=AGENT, user=None):
    """Write the example agent's image: the cached one, plus a layer with this code. Buildah takes far longer."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as files:
        for folder in ("executor_client", "netpolicy", "examples"):
            files.add(source / folder, f"opt/project/{folder}")
    with tarfile.open(agent_libraries()) as old, tarfile.open(archive, "w") as new:
        [manifest] = json.load(old.extractfile("manifest.json"))
        config = json.load(old.extractfile(manifest["Config"]))
        config["rootfs"]["diff_ids"].append(f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}")
        config.pop("history")
        config["config"]["User"] = user or config["config"]["User"]
        for name in manifest["Layers"]:
            new.addfile(old.getmember(name), old.extractfile(name))
        manifest = {"Config": "config.json", "RepoTags": [tag], "Layers": [*manifest["Layers"], "project.tar"]}
        added = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps([manifest]).encode()}
        for name, content in {**added, "project.tar": layer.getvalue()}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            new.addfile(member, io.BytesIO(content))
    return archive
