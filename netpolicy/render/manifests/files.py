"""A guard as a tree of files: its manifests at the top, and each layer's config in a folder, to be read."""

import json

import yaml

from netpolicy.render.guard import Guard
from netpolicy.render.layout import POLICY_FILE, Manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.modes import mode_of
from netpolicy.render.text import HEADER


def every_file(guard: Guard) -> dict[str, str]:
    """`kubectl apply` takes a folder's files by name, and these names sort in the order that works."""
    rendered = manifests(guard)
    groups = {
        "admission.yaml": rendered.admission,
        "namespaces.yaml": rendered.namespaces.values(),
        "networkpolicies.yaml": rendered.network_policies.values(),
        "pod-config.yaml": [rendered.pod_config],
        "roles.yaml": rendered.roles.values(),
        "servers.yaml": [*rendered.services.values(), *(each for s in rendered.servers.values() for each in s)],
    }
    files = {name: HEADER + as_yaml(*group) for name, group in groups.items()}
    files |= {
        f"executor/{name}": rendered.pod_config["data"][name] for name in (POLICY_FILE, mode_of(guard).settings_file)
    }
    for role, server in rendered.servers.items():
        files |= {f"{role}/{name}": text for name, text in server.files.items()}
    return files


class _Dumper(yaml.CSafeDumper):
    """Writes a config file inside a manifest line by line."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)


def as_yaml(*objects: Manifest) -> str:
    """By way of JSON, so that an object used twice is written twice, not as an alias."""
    return yaml.dump_all(json.loads(json.dumps(objects)), Dumper=_Dumper, sort_keys=False, width=120)
