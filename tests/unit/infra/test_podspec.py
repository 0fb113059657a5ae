"""A pod spec in Pulumi's spelling is guarded, or refused, like one in Kubernetes'."""

import pytest
from pulumi_kubernetes.core.v1 import ContainerArgs, EmptyDirVolumeSourceArgs, PodSpecArgs, VolumeArgs
from pydantic.alias_generators import to_snake

from infra.podspec import as_manifest
from netpolicy import Policy
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.spec import protect
from tests.unit.render.pod_cases import REFUSED, guard_with


def in_snake_case(value):
    if isinstance(value, dict):
        return {to_snake(key): in_snake_case(item) for key, item in value.items()}
    return [in_snake_case(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("spec", [spec for spec, metadata, _ in REFUSED if not metadata])
def test_the_reasons_are_the_same(spec):
    guard = guard_with(Policy())
    assert refusals(as_manifest(in_snake_case(spec)), guard) == refusals(spec, guard) != []


def test_typed_arguments_keep_their_pull_secrets_and_their_own_keys():
    spec = PodSpecArgs(
        containers=[ContainerArgs(name="app")],
        volumes=[VolumeArgs(name="tmp", empty_dir=EmptyDirVolumeSourceArgs())],
        image_pull_secrets=[{"name": "mine"}],
        node_selector={"host_port": "yes"},
    )
    guarded = protect(as_manifest(spec), guard_with(Policy(resolver=["10.96.0.53"]), pull_secrets=["ours"]))
    assert guarded["imagePullSecrets"] == [{"name": "mine"}, {"name": "ours"}]
    assert guarded["node_selector"] == {"host_port": "yes"}
