from importlib.metadata import PathDistribution
from pathlib import Path


def test_without_a_known_source_the_project_asks_no_index_for_the_package(netpolicy, monkeypatch):
    read_text = PathDistribution.read_text
    monkeypatch.setattr(PathDistribution, "read_text", lambda self, name: read_text(self, name.replace("direct", "no")))
    assert netpolicy("init")[0] == 0
    advice, requirement = Path("requirements.txt").read_text().splitlines()
    assert advice.startswith("# Put in the URL")
    assert requirement.startswith("a2a-callback-guard[infra] @ file:///")
