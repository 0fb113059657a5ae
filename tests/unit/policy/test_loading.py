"""Policy files as people write them, and the mistakes that must stop before any change."""

import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from netpolicy import Policy, PolicyError
from netpolicy.core.document import MAX_BYTES, read_document
from tests.lab import REPOSITORY

EXAMPLE = REPOSITORY / "examples/policy.yaml"
SCHEMA = json.loads((REPOSITORY / "docs/policy.schema.json").read_text())
DATABASE = {"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": "tasks"}


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "policy").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Policy.load(tmp_path / "policy")

    return load


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.encode("utf-16"),
    "document markers": lambda text: f"---\n{text}...\n",
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "JSON": lambda text: json.dumps(yaml.safe_load(text)),
    "JSON with tabs": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    "JSON that names its schema": lambda text: json.dumps({"$schema": "policy.schema.json", **yaml.safe_load(text)}),
    "upper case and a dot": lambda text: text.replace("hooks.partner.example", "Hooks.PARTNER.example."),
    "stray spaces": lambda text: text.replace("161.26.0.0/16", '" 161.26.0.0/16 "'),
    "a CIDR for an address": lambda text: text.replace("35.200.1.2", "35.200.1.2/32"),
    "duplicates": lambda text: text.replace("api.model.example", "api.model.example, API.model.example"),
    "overlaps": lambda text: text.replace("161.26.0.0/16", "161.26.128.0/17, 161.26.0.0/17, 161.26.3.4"),
    "a host under a wildcard": lambda text: text.replace("egress_hosts", "  - host: a.events.example\negress_hosts"),
    "a port as text": lambda text: text.replace("5432", '"5432"'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_is_the_same_policy(load, form):
    clean, saved = Policy.load(EXAMPLE), load(SAVED_AS[form](EXAMPLE.read_text()))
    assert saved == clean
    assert saved.digest == clean.digest


def test_an_address_that_yaml_would_read_as_a_number(load):
    assert str(load("deny_cidrs: [2600:1:2:3:4:5:6:7]").deny_cidrs[0]) == "2600:1:2:3:4:5:6:7/128"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deny_cidr: [1.2.3.0/24]", "unknown key 'deny_cidr'; did you mean deny_cidrs?"),
        ("allow_private: true", "unknown key 'allow_private'"),
        ("partners: [{hosts: a.example}]", "partners[0]: unknown key 'hosts'; did you mean host?"),
        ("deny_cidrs: [1.2.3.4]\ndeny_cidrs: []", "line 2: the key 'deny_cidrs' is repeated"),
        ('{"partners": [], "partners": []}', "the key 'partners' is repeated"),
        ("partners:\n", "partners has no value"),
        ("partners:\n- host: a.example\n  cidrs:\n", "partners[0]: cidrs has no value"),
        ("partners: [{host: a.example, cidrs: []}]", "partners[0]: a partner needs"),
        ("partners: [{host: a.example}, {host: a.example, cidrs: [8.8.8.8]}]", "both with and without cidrs"),
        ("deny_cidrs: [10.1.2.3/16]", "deny_cidrs[0]: '10.1.2.3/16' has host bits set; write 10.1.0.0/16"),
        ("deny_cidrs: 1.2.3.4", "deny_cidrs: expected a list"),
        ("deny_cidrs: [010.0.0.1]", "is not an address or a CIDR"),
        ("deny_cidrs: ['::ffff:1.2.3.4']", "write it as IPv4 (1.2.3.4)"),
        ("partners: [{host: 'https://a.example/x'}]", "partners[0].host: 'https://a.example/x' is not a hostname"),
        ("partners: [{host: '*.com'}]", "at least two labels"),
        ("partners:\n- host: *.a.example", "quote a value that starts with *"),
        ("partners: [{host: a.svc.cluster.local}]", "is an internal name"),
        ("partners: [{cidrs: [168.63.0.0/16]}]", "overlaps the forbidden range 168.63.129.16/32 (metadata)"),
        ("{deny_cidrs: [8.8.8.8], partners: [{cidrs: [8.8.8.0/24]}]}", "overlaps the forbidden range 8.8.8.8/32"),
        ("egress_hosts: [a.example]", "restricts nothing without partners"),
        ("upstreams: []", "upstreams: "),
        ("upstreams: [{address: 10.0.0.2, tls_name: a.example}]", "10.0.0.2 is not public (private)"),
        ("nat64_prefixes: ['2600::/33']", "not an IPv6 prefix of length"),
        ("partners:\n\t- host: a.example", "in '\\t- host: a.example'"),
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        ("- a\n- b", "expected keys with values"),
        ("{}\n---\npartners: []", "several YAML documents"),
        ("a: &x [1]\nb: *x", "aliases and tags are not supported"),
        ("[" * 100_000, "nested deeper than the limit of 12"),
        ("#" * (MAX_BYTES + 1), "larger than the limit of 8 MiB"),
        (b"deny_domains: [caf\xe9.example]", "not UTF-8 text"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_mistake_is_named_on_one_line(load, text, message):
    with pytest.raises(PolicyError) as raised:
        load(text)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"port": 443}, "port 443 is never an exception"),
        ({"port": 53}, "port 53 is never an exception"),
        ({"address": "169.254.169.254"}, "metadata"),
        ({"address": "168.63.129.16"}, "metadata"),
        ({"address": "64:ff9b::a9fe:a9fe"}, "metadata"),
        ({"address": "10.96.0.1"}, "control_plane"),
        ({"address": "10.0.0.0/24"}, "one address belongs here"),
        ({"reason": " "}, "must not be blank"),
    ],
    ids=str,
)
def test_n5_an_exception_is_narrow(change, message):
    assert Policy.parse({"control_plane_cidrs": ["10.96.0.1"], "exceptions": [DATABASE]}).exceptions
    with pytest.raises(PolicyError, match=message):
        Policy.parse({"control_plane_cidrs": ["10.96.0.1"], "exceptions": [DATABASE | change]})


def test_a_missing_file_is_never_the_defaults(tmp_path, monkeypatch):
    for value, message in ((str(tmp_path / "gone.yaml"), r"gone\.yaml: No such file"), ("", "set but empty")):
        monkeypatch.setenv("NETPOLICY_FILE", value)
        with pytest.raises(PolicyError, match=message):
            Policy.from_environment()
    monkeypatch.delenv("NETPOLICY_FILE")
    assert Policy.from_environment() == Policy()


def test_a_policy_is_immutable():
    with pytest.raises(ValueError, match="frozen"):
        Policy().deny_cidrs = ()


@pytest.mark.parametrize(
    "policy",
    [Policy(), Policy(partners=[]), Policy.load(EXAMPLE), Policy(exceptions=[DATABASE | {"reason": "Zoë's 🐘"}])],
)
def test_settings_are_read_back_and_meet_the_schema(policy):
    assert Policy.parse(read_document(json.dumps(policy.settings()).encode())) == policy
    jsonschema.validate(policy.settings(), SCHEMA)


@pytest.mark.parametrize("settings", [{"partners": None}, {"deny_cidr": []}, {"exceptions": [{"port": 1}]}], ids=str)
def test_the_schema_refuses_what_the_policy_does(settings):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(settings, SCHEMA)


_SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(["a.example", "8.8.8.0/24", "::1"])
_KEYS = st.sampled_from([*Policy.model_fields, *DATABASE, "cidrs", "pods", "labels", "tls_name"])
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner), max_leaves=5)


@given(st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_any_document_is_a_policy_or_a_policy_error(settings):
    try:
        policy = Policy.parse(read_document(json.dumps(settings).encode()))
    except PolicyError as error:
        assert str(error).isprintable()
    else:
        assert Policy.parse(policy.settings()) == policy


LOCALHOST = {"host": "localhost", "address": "127.0.0.1", "reason": "tools"}


def test_a_range_of_ports_has_one_spelling(load):
    written = load("exceptions: [{host: LocalHost., address: 127.0.0.1, port: 01024 - 65535, reason: tools}]")
    assert written == Policy(exceptions=[LOCALHOST | {"port": "1024-65535"}]) == Policy.parse(written.settings())
    jsonschema.validate(written.settings(), SCHEMA)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"port": "1-1000"}, "is never an exception"),
        ({"port": "400-500"}, "port 443 is never an exception"),
        ({"port": "2000-1000"}, "is no range of ports"),
        ({"port": "1024-70000"}, "is no range of ports"),
        ({"port": "1024-2000 accept; ip daddr 10.0.0.1"}, "is no range of ports"),
        ({"port": "1024-2000", "address": "10.0.0.5"}, "only host localhost"),
        ({"port": "1024-2000", "host": "db.internal"}, "only host localhost"),
    ],
)
def test_a_range_opens_nothing_that_stays_closed(change, cause):
    with pytest.raises(PolicyError, match=cause):
        Policy.parse({"exceptions": [LOCALHOST | change]})


def test_a_list_on_trial_is_checked_like_any_other_and_restricts_nothing():
    assert not Policy(partners=[], enforce_partners=False).partner_set.restricts
    for settings, cause in (({}, "no list to try"), ({"partners": [{"cidrs": ["10.0.0.0/8"]}]}, "overlaps")):
        with pytest.raises(PolicyError, match=cause):
            Policy.parse({"enforce_partners": False, **settings})
