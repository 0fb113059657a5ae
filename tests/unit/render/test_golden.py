"""What people read in an incident. After a deliberate change: python -m tests.unit.render.test_golden"""

import json
from pathlib import Path

import pytest

from netpolicy import Policy
from netpolicy.render.guard import Guard
from netpolicy.render.manifests.files import every_file
from tests.lab import REPOSITORY

GOLDEN = Path(__file__).with_name("golden")
SERVICES = {
    "resolver": ["34.118.224.53", "fd00:96::53"],
    "gateway": ["34.118.224.44", "fd00:96::44"],
    "canary": ["34.118.224.99"],
}
POLICY = Policy.load(REPOSITORY / "examples/policy.yaml").model_copy(update=SERVICES)
GUARD = Guard.for_review(POLICY, "agents", "registry.example/guard:1")
REPEATS = ("pod-config.yaml", "servers.yaml")  # they hold the config files again
PROGRAMS = (".lua", ".py", "public.rpz")  # copied from the source
SCHEMA = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Policy.model_json_schema()}

FILES = {GOLDEN / name: text for name, text in every_file(GUARD).items() if not name.endswith(REPEATS + PROGRAMS)}
FILES[REPOSITORY / "docs/policy.schema.json"] = json.dumps(SCHEMA, indent=2) + "\n"


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_file_is_as_reviewed(path):
    assert FILES[path] == path.read_text()


def test_no_file_is_left_over():
    assert {path for path in GOLDEN.rglob("*") if path.is_file()} <= FILES.keys()


if __name__ == "__main__":
    for path, text in FILES.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
