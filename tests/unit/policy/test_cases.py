"""The model-labelled addresses and URLs in cases/. `either` means that both verdicts are acceptable."""

import csv
import json
import string
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor_client import CallbackRejected, check_url
from netpolicy import Category, Policy

CASES = Path(__file__).with_name("cases")
ADDRESSES = list(csv.DictReader((CASES / "addresses.tsv").read_text().splitlines(), delimiter="\t"))
URLS = [json.loads(line) for line in (CASES / "urls.jsonl").read_text().splitlines()]
POLICY = Policy()


@pytest.mark.parametrize("case", [c for c in ADDRESSES if c["verdict"] != "either"], ids=lambda c: c["address"])
def test_address(case):
    category = POLICY.denial(ip_address(case["address"]))
    assert (category is None) == (case["verdict"] == "allow")
    label = case["category"].replace("cloud-", "").replace("-", "_")
    if label in list(Category):
        assert category == label


@pytest.mark.parametrize("case", [c for c in URLS if c["verdict"] == "accept"], ids=lambda c: c["why"])
def test_accepted_url_keeps_its_target(case):
    assert case["url"].endswith(check_url(case["url"], POLICY).target.removeprefix("/"))


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ('/cb/{id}?t="a"', "/cb/%7Bid%7D?t=%22a%22"),
        ("/<^`|>", "/%3C%5E%60%7C%3E"),
        ("/100%?a=%2&b=%zz&c=%2f%2F%%41", "/100%25?a=%252&b=%25zz&c=%2f%2F%25%41"),
        ("/-._~:@!$&'()*+,;=?/?a[0]=", "/-._~:@!$&'()*+,;=?/?a[0]="),
    ],
)
def test_only_what_no_uri_may_hold_is_encoded(written, sent):
    assert check_url(f"https://hooks.example.com{written}", POLICY).target == sent


@given(st.text(st.sampled_from(sorted(set(string.punctuation + "%%2fAé😀") - set("#\\")))))
def test_encoding_keeps_a_targets_meaning_and_is_done_once(written):
    sent = check_url(f"https://hooks.example.com/{written}", POLICY).target
    assert unquote_to_bytes(sent) == unquote_to_bytes(f"/{written}")
    assert check_url(f"https://hooks.example.com{sent}", POLICY).target == sent


@pytest.mark.parametrize("case", [c for c in URLS if c["verdict"] == "reject"], ids=lambda c: c["why"])
def test_rejected_url(case):
    with pytest.raises(CallbackRejected) as raised:
        check_url(case["url"], POLICY)
    assert isinstance(raised.value.category, Category)
    assert raised.value.__context__ is None
