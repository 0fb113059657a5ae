import io
import json
import sys
from pathlib import Path

import pytest

from tests.unit.cli.samples import GUARD, config_map


@pytest.fixture
def saved_guard(netpolicy, monkeypatch):
    """Writes guard.json, and gives a function that writes another guard in its place."""
    monkeypatch.delenv("HELM_NAMESPACE", raising=False)

    def save(guard):
        Path("guard.json").write_text(json.dumps(config_map(guard)))

    save(GUARD)
    return save


@pytest.fixture
def inject(netpolicy, saved_guard, monkeypatch):
    """Takes bytes, text, or objects to be written as JSON."""

    def call(given, *options):
        text = given if isinstance(given, str | bytes) else json.dumps(given)
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode() if isinstance(text, str) else text))
        )
        return netpolicy("inject", "--guard", "guard.json", *options)

    return call
