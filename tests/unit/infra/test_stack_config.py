"""Stack config, in the form in which Pulumi hands it over."""

import json

import pytest
import yaml

from infra.config import parse_stack_config
from netpolicy import Policy, PolicyError
from tests.lab import REPOSITORY


def parse(**values):
    return parse_stack_config(
        "p", {"p:image": "guard:1", **{k if ":" in k else f"p:{k}": v for k, v in values.items()}}
    )


def test_the_keys_are_those_of_a_file():
    file = REPOSITORY / "examples/policy.yaml"
    values = {key: json.dumps(value) for key, value in yaml.safe_load(file.read_text()).items()}
    assert parse(**values, **{"kubernetes:namespace": "other"}).policy() == Policy.load(file)


def test_a_policy_file_lies_beside_the_project():
    assert parse(policy_file="policy.yaml").policy(REPOSITORY / "examples") == Policy.load(
        REPOSITORY / "examples/policy.yaml"
    )


def test_an_empty_partner_set_stays_empty():
    assert parse(partners="[]").policy().partners == ()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"partners": ""}, "partners has no value"),
        ({"partner": "[]"}, "did you mean partners?"),
        ({"callback-guard:partners": "[]"}, "would be ignored; did you mean p:partners?"),
        ({"deny_cidrs": "1.2.3.0/24"}, "deny_cidrs: expected a list"),
        ({"executor": '{"imag": "x"}'}, "executor: unknown key 'imag'"),
        ({"policy_file": "p.yaml", "partners": "[]"}, "partners: cannot be used together with policy_file"),
        ({"policy_file": "gone.yaml"}, "gone.yaml: No such file"),
        ({"keep_images": "-1"}, "keep_images: "),
        ({"image": 'x" || true'}, "image: "),
        ({"callback_url": "https://a.example/", "partners": "[]"}, "callback_url: the host is not among"),
    ],
    ids=str,
)
def test_a_mistake_is_named(values, message):
    with pytest.raises(PolicyError) as raised:
        parse(**values).policy()
    assert message in str(raised.value)
