"""The largest policy that the manual promises. It needs no server, and is too slow for the unit tests."""

import json

from netpolicy import Policy
from netpolicy.render.guard import Guard
from netpolicy.render.manifests import archive
from netpolicy.render.manifests.objects import manifests
from tests.lab import release, sizes


def test_ten_thousand_partners_and_ranges_fit_with_five_thousand_nodes(tmp_path):
    policy = Policy(partners=sizes.partners(10_000), deny_cidrs=sizes.published_list(10_000))
    guard = Guard.for_review(policy, "agents", "guard")
    guard = guard.with_found(node_cidrs=sizes.node_addresses(5_000))
    rendered = manifests(guard)
    for server in rendered.servers.values():
        assert archive.config_files(server.config) == server.files
        assert server.deployment["spec"]["template"]["spec"]["initContainers"][0]["name"] == "unpack"

    (file := tmp_path / "policy.json").write_text(rendered.pod_config["data"]["policy.json"])
    assert len(json.loads(file.read_text())["partners"]) == 10_000
    read = release.python("-c", "import sys, netpolicy; print(netpolicy.Policy.load(sys.argv[1]).digest)", file)
    assert read.strip() == Policy.load(file).digest
