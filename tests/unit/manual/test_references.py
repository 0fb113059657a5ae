"""What the manual names exists, and what exists is in the manual."""

import re

import pytest

from executor_client import Limits, Outcome
from infra.config import ExecutorConfig, StackConfig
from netpolicy import Category, Policy
from netpolicy.render.server_options import ServerOptions
from tests.lab import REPOSITORY
from tests.lab.manual import PAGES, anchor_of, section, text


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "SECURITY.md"])
def test_links_lead_to_files_headings_and_tests(page):
    broken = []
    for label, target, anchor in re.findall(r"\[([^]]+)\]\(([^)#]*)#?([^)]*)\)", text(page)):
        path = (REPOSITORY / page).parent / target if target else REPOSITORY / page
        content = path.read_text() if path.is_file() else ""
        headings = [anchor_of(heading) for heading in re.findall(r"^#+ (.*)", content, re.MULTILINE)]
        named_test = label.startswith("`test_") and f"def {label.strip('`')}("
        if not path.exists() or (anchor and anchor not in headings) or (named_test and named_test not in content):
            broken.append(label)
    assert broken == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/reference.md#categories", [*Category, *Outcome]),
        ("docs/policy.md#keys", Policy.model_fields),
        ("docs/cluster.md#stack-keys", StackConfig.model_fields.keys() - Policy.model_fields.keys()),
        ("docs/cluster.md#stack-keys", [*ExecutorConfig.model_fields, *ServerOptions.model_fields]),
        ("docs/client.md#limits", Limits.model_fields),
    ],
    ids=["categories", "policy keys", "stack keys", "their keys", "limits"],
)
def test_nothing_is_left_out(page, names):
    assert [name for name in names if f"`{name}`" not in section(page)] == []


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text("README.md")] == []
