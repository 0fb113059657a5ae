import sys

import pytest

from netpolicy.cli.app import main


@pytest.fixture
def netpolicy(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NETPOLICY_FILE", raising=False)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["netpolicy", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return call
