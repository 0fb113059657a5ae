"""Each layer alone, on the real kernel or server, without a cluster."""

import os
import shlex

import pytest

from tests.lab.authority import certificate
from tests.lab.container import nft_command
from tests.lab.network import machine
from tests.lab.world import running_world


@pytest.fixture(scope="module")
def world():
    with running_world() as world:
        yield world


@pytest.fixture(scope="module")
def servers(world):
    """The addresses of a namespace called `servers`, for the resolver and the gateway."""
    with machine("servers") as addresses:
        yield addresses


@pytest.fixture(autouse=True)
def _nft_of_the_image(request, tmp_path_factory, monkeypatch):
    """Goes before this machine's own, unless the test asks for `nft_of_this_machine`."""
    if "nft_of_this_machine" not in request.fixturenames:
        program = tmp_path_factory.mktemp("bin") / "nft"
        program.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, nft_command()))} "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)


@pytest.fixture
def nft_of_this_machine():
    """Debian 12's, as on a host that runs `netpolicy apply`."""


@pytest.fixture(autouse=True)
def _trust_the_lab(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate()))
