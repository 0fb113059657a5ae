"""Images with and without CA certificates."""

import shutil
import ssl
from contextlib import contextmanager
from pathlib import Path

import certifi
import pytest

from executor_client import Outcome
from tests.lab import authority
from tests.lab.cache import run


@contextmanager
def mounted(source, target):
    """In the lab's own mount namespace."""
    run("mount", "--bind", source, target)
    try:
        yield
    finally:
        run("umount", target)


@pytest.fixture
def bare_image(lab, tmp_path, monkeypatch):
    """The system has no certificates, and httpx's bundle holds the lab's authority."""
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    (empty := tmp_path / "empty").mkdir()
    with (
        mounted(empty, Path(ssl.get_default_verify_paths().openssl_cafile).parent),
        mounted(authority.certificate(), certifi.where()),
    ):
        yield


def about_certificates(caplog):
    return [(record.levelname, record.getMessage()) for record in caplog.records if "CA cert" in record.getMessage()]


async def test_an_image_without_certificates_says_so_at_start_and_trusts_what_httpx_does(lab, bare_image, caplog):
    async with lab.client(None) as client:
        [(level, line)] = about_certificates(caplog)
        assert (level, "install ca-certificates" in line) == ("WARNING", True)
        await client.register()
        assert await client.deliver() == (Outcome.DELIVERED, 1)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
async def test_a_missing_trust_store_that_the_operator_named_is_said_at_start_and_not_replaced(
    lab, bare_image, caplog, monkeypatch, variable
):
    monkeypatch.setenv(variable, "/missing")
    async with lab.client(None) as client:
        [(level, line)] = about_certificates(caplog)
        assert (level, variable in line) == ("ERROR", True)
        await client.register()
        assert await client.deliver() == (Outcome.TLS_FAILED, 3)


async def test_a_folder_of_certificates_is_a_trust_store(lab, bare_image, caplog, monkeypatch, tmp_path):
    shutil.copy(authority.certificate(), tmp_path)
    run("openssl", "rehash", tmp_path)
    monkeypatch.setenv("SSL_CERT_DIR", f"/missing:{tmp_path}")
    async with lab.client() as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert about_certificates(caplog) == []
