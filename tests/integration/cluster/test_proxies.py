"""Requests and streams take the way that kubectl would, from a machine that cannot resolve the API server's name."""

import asyncio
from base64 import b64encode
from contextlib import closing

import pytest

from netpolicy.cluster.api import ClusterError
from tests.integration.cluster.scripted_server import ADDRESS, NAME, POD, ScriptedServer, cluster_at, execute, read
from tests.lab.nameserver import Nameserver
from tests.lab.network import machine, within
from tests.lab.squid import running_squid

PROXY = "10.20.0.10"
SQUID, DEAD = f"http://{PROXY}:80", f"http://{PROXY}:81"


@pytest.fixture(scope="module")
def laptop():
    with running_squid(PROXY, 80), machine("laptop") as (address, _):
        yield address


@pytest.fixture
async def server(laptop):
    async with Nameserver({NAME: [ADDRESS]}).serving("127.0.0.1"), ScriptedServer().serving(ADDRESS, "127.0.0.1") as it:
        yield it


async def use(cluster, namespace="laptop"):
    return [await asyncio.to_thread(within, namespace, action, cluster) for action in (read, execute)]


async def test_only_the_proxy_knows_the_name(server):
    with pytest.raises(ClusterError, match="Failed to resolve"):
        await use(cluster_at(NAME))


@pytest.mark.parametrize(
    ("proxy_url", "variables"),
    [
        (SQUID, {}),
        (f"http://{PROXY}", {}),
        (SQUID, {"HTTPS_PROXY": DEAD, "NO_PROXY": "*"}),
        (None, {"HTTPS_PROXY": SQUID}),
        (None, {"https_proxy": f"{PROXY}:80", "no_proxy": "other.example"}),
    ],
    ids=str,
)
async def test_requests_and_streams_go_through_the_proxy(server, monkeypatch, proxy_url, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cluster = cluster_at(NAME, proxy_url)
    assert await use(cluster) == [POD, "hello"]


@pytest.mark.parametrize(
    ("host", "variables"),
    [
        (ADDRESS, {}),
        (ADDRESS, {"ALL_PROXY": f"socks5://{PROXY}:81"}),
        (ADDRESS, {"HTTPS_PROXY": f"socks5://{PROXY}:81", "NO_PROXY": "other.example, 35.200.0.0/16"}),
        (NAME, {"HTTPS_PROXY": DEAD, "NO_PROXY": "*.cluster.example"}),
        ("127.0.0.1", {"HTTPS_PROXY": DEAD}),
    ],
    ids=str,
)
async def test_requests_and_streams_go_direct(server, monkeypatch, host, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cluster = cluster_at(host)
    assert await use(cluster, None) == [POD, "hello"]


async def test_the_proxy_gets_its_password_and_no_error_shows_it(laptop):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        writer.close()

    with closing(await asyncio.start_server(refuse, PROXY, 82)):
        cluster = cluster_at(NAME, f"http://me:s3cret%40@{PROXY}:82")
        for action in (read, execute):
            with pytest.raises(ClusterError, match="407") as caught:
                await asyncio.to_thread(action, cluster)
            assert "s3cret" not in str(caught.value)
    assert [b"Basic " + b64encode(b"me:s3cret@") in head for head in heads] == [True, True]
