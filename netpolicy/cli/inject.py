"""`netpolicy inject`."""

import os
import sys
from typing import Annotated, Any

import typer

from netpolicy.cli.inputs import load_guard
from netpolicy.cli.options import Context, GuardFile, Kubeconfig
from netpolicy.cli.output import note
from netpolicy.render.layout import some_of
from netpolicy.render.workloads.documents import ManifestError, edit_documents
from netpolicy.render.workloads.editing import guard_in_place, name_of
from netpolicy.render.workloads.templates import is_in, objects_in, other_containers, pod_specs


def inject(
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            envvar="HELM_NAMESPACE",
            show_envvar=False,
            help="The guarded namespace. Default: $HELM_NAMESPACE, else that of --guard, else agents.",
        ),
    ] = None,
    guard: GuardFile = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Read manifests on standard input, and write them with every pod template guarded.

    Objects of another namespace, and those without a pod template, pass through. YAML stays YAML, and JSON stays JSON.
    Standard error names whatever has an image outside of a pod template. It also serves as a Helm post-renderer.

    \b
    Example: kubectl kustomize overlays/prod | netpolicy inject | kubectl apply -n agents -f -
    """
    if sys.stdin.isatty():
        raise ManifestError("inject reads manifests on standard input, as in: netpolicy inject < agent.yaml")
    raw = sys.stdin.buffer.read()
    deployed = load_guard(guard, namespace, kubeconfig, context or os.environ.get("HELM_KUBECONTEXT"))
    namespace = deployed.options.namespace
    if deployed.options.removing:
        note(f"the guard of namespace {namespace} is being removed, so the manifests pass through unchanged")
        sys.stdout.buffer.write(raw)
        return

    ours, others, reasons, remarks = [], [], [], []

    def edit(document: Any) -> None:
        for found in objects_in(document):
            if paths := other_containers(found, namespace):
                remarks.append(f"{name_of(found)} is not guarded at {some_of(paths)}: no pod template is known there")
            if not is_in(found, namespace):
                if pod_specs(found) or other_containers(found, str(found["metadata"]["namespace"])):
                    others.append(name_of(found))
            elif pod_specs(found):
                reasons.extend(guard_in_place(found, deployed))
                ours.append(name_of(found))

    guarded = edit_documents(raw, edit)
    if reasons:
        raise ManifestError(some_of(reasons, ". "))
    sys.stdout.buffer.write(guarded.encode())
    for remark in remarks:
        note(remark)
    if others and not ours:
        note(f"nothing was guarded, since no workload is in namespace {namespace}: {some_of(others)}")
