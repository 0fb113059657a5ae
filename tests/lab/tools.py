"""The programs that the lab runs. Installing them is the only step that uses the machine's own network."""

import asyncio
import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab import LOCK
from tests.lab.cache import CACHE, cached, run

GO_MODULE = Path(__file__).with_name("go")
CILIUM_MODULE = GO_MODULE / "cilium"
API_SERVER_MODULE = GO_MODULE / "apiserver"
GVISOR_MODULE, AGENT_SANDBOX_MODULE = GO_MODULE / "gvisor", GO_MODULE / "agent-sandbox"
QUICK_BUILD = ("-buildvcs=false", "-gcflags=all=-N -l -dwarf=false")
PROVIDER_VERSION = "4.25.0"
HELM_VERSIONS = {3: "3.15.1", 4: "4.2.0"}
# For kube-apiserver 1.34, where MutatingAdmissionPolicy is off by default.
_SERVE_INJECTION = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)


def conda(name, *specs):
    """A prefix that holds these packages of conda-forge."""

    async def install(prefix):
        import rattler

        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=CACHE / "conda", show_progress=False)

    return cached(name, specs, lambda prefix: asyncio.run(install(prefix)), f"installing {', '.join(specs)}")


def debian(package):
    """The files of a Debian package. Only its libraries are installed, so that no service starts."""

    def unpack(folder):
        run("apt-get", "download", package, cwd=folder)
        archive = next(folder.glob("*.deb"))
        needs = [need.strip() for need in run("dpkg-deb", "--field", archive, "Depends").split(",")]
        libraries = [need for need in needs if need.startswith("lib")]
        run("apt-get", "satisfy", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300", *libraries)
        run("dpkg", "--extract", archive, folder)

    return cached(package, [package, Path("/etc/os-release")], unpack, f"unpacking Debian's {package}")


def cluster_programs():
    return conda(
        "cluster",
        *(f"kubernetes-{part}==1.34.3" for part in ("server", "node", "client")),
        "etcd==3.4.16",
        "cni-plugins==1.3.0",
        "pulumi-core==3.125.0",
        "pulumi-sdk-python==3.125.0",
    )


def kubernetes_version():
    """Of the API server. The variable KUBERNETES names it."""
    return os.environ.get("KUBERNETES") or "1.34"


def api_server(version=None):
    """The start of a command line for one that serves injection."""
    match version or kubernetes_version():
        case "1.34":
            return [cluster_programs() / "bin/kube-apiserver", *_SERVE_INJECTION]
        case "1.37":
            return [_api_server_1_37() / "kube-apiserver"]
        case other:
            sys.exit(f"lab: KUBERNETES is {other!r}, and must be 1.34 or 1.37")


def _api_server_1_37():
    def build(folder):
        with _go(API_SERVER_MODULE) as go:
            version = go("list", "-m", "-f", "{{.Version}}", "k8s.io/kubernetes").strip()
            told = {"gitVersion": version, "gitMajor": "1", "gitMinor": version.split(".")[1]}
            flags = " ".join(f"-X k8s.io/component-base/version.{key}={value}" for key, value in told.items())
            go("build", *QUICK_BUILD, f"-ldflags=-s -w {flags}", "-o", f"{folder}/", "tool")

    notice = "building kube-apiserver 1.37: about 6 minutes on two cores, once"
    return cached("apiserver", [API_SERVER_MODULE / "go.sum"], build, notice)


def helm(major=3):
    return conda(f"helm-{major}", f"kubernetes-helm=={HELM_VERSIONS[major]}") / "bin/helm"


def go_programs():
    """A folder with kube-router and Pulumi's Kubernetes provider."""

    def build(folder):
        programs = {
            "pulumi-resource-kubernetes": "./provider",
            "kube-router": "github.com/cloudnativelabs/kube-router/v2/cmd/kube-router",
        }
        with _go(GO_MODULE) as go:
            for name, package in programs.items():
                go("build", *QUICK_BUILD, "-ldflags=-s -w", "-o", folder / name, package)

    notice = "building Pulumi's provider and kube-router: about 7 minutes on two cores, once"
    return cached("go-programs", [GO_MODULE / "go.sum", GO_MODULE / "provider/main.go"], build, notice)


def wheelhouse():
    """What a stranger's `pip install` and Pulumi's own would fetch."""

    def download(folder):
        run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder, "--requirement", LOCK, "wheel==0.45.1")

    return cached("wheelhouse", [LOCK, sys.version], download, "downloading wheels for the package's tests")


def cilium_programs():
    """A folder with Cilium's agent and CNI plugin, the BPF sources that the agent compiles, and its CRDs."""

    def build(folder):
        with _go(CILIUM_MODULE) as go:
            module = json.loads(go("mod", "download", "-json", "github.com/cilium/cilium"))
            version = f"-X {module['Path']}/pkg/version.ciliumVersion={module['Version'].removeprefix('v')}"
            go("build", *QUICK_BUILD, f"-ldflags=-s -w {version}", "-o", f"{folder}/", "tool")
        (folder / "daemon").rename(folder / "cilium-agent")
        for part in ("bpf", "pkg/k8s/apis/cilium.io/client/crds"):
            run("cp", "--recursive", "--no-preserve=mode", Path(module["Dir"], part), folder)

    return cached("cilium", [CILIUM_MODULE / "go.sum"], build, "building Cilium: about 7 minutes on two cores, once")


def runsc():
    """gVisor. It reaches into the Go runtime, and so needs the Go of its day, and those parts optimised."""

    def build(folder):
        optimised = (f"-gcflags={each}=-dwarf=false" for each in ("std", "gvisor.dev/...", "golang.org/x/sys/..."))
        with _go(GVISOR_MODULE, "go-1.23", "1.23.12") as go:
            go("build", *QUICK_BUILD, *optimised, "-ldflags=-s -w", "-o", f"{folder}/", "gvisor.dev/gvisor/runsc")

    return cached("gvisor", [GVISOR_MODULE / "go.sum"], build, "building gVisor: about 2 minutes, once") / "runsc"


def agent_sandbox():
    """A folder with the controller of kubernetes-sigs/agent-sandbox, and its CRDs."""

    def build(folder):
        with _go(AGENT_SANDBOX_MODULE) as go:
            module = json.loads(go("mod", "download", "-json", "sigs.k8s.io/agent-sandbox"))
            go("build", *QUICK_BUILD, "-ldflags=-s -w", "-o", f"{folder}/", "tool")
        run("cp", "--recursive", "--no-preserve=mode", Path(module["Dir"], "k8s/crds"), folder)

    notice = "building agent-sandbox's controller: about 3 minutes, once"
    return cached("agent-sandbox", [AGENT_SANDBOX_MODULE / "go.sum"], build, notice)


@contextmanager
def _go(module, name="go", version="1.26.3"):
    """A function that runs `go` in this module, with a build cache that lasts as long as the block."""
    go = conda(name, f"go-nocgo=={version}") / "bin/go"
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"CGO_ENABLED": "0", "GOGC": "400", "GOCACHE": scratch, "GOTOOLCHAIN": "local"}
        yield lambda *arguments: run(go, *arguments, cwd=module, env=env)
