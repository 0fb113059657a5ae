import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from tests.integration.sql.processes import Replica
from tests.lab import authority
from tests.lab.nameserver import Nameserver
from tests.lab.postgres import running_postgres
from tests.lab.receiver import Receiver
from tests.unit.sql.sql_contract import OLD

HOST, RECEIVER, NAMESERVER = "hooks.partner.example", "151.101.7.7", "10.20.0.53"
SHAKY_HOST, SHAKY_RECEIVER = "shaky.partner.example", "151.101.7.8"


@pytest.fixture(scope="package")
def postgres():
    with running_postgres("10.20.0.6") as server:
        yield server


@pytest.fixture
def url(postgres):
    url = postgres.create_database()
    yield url
    postgres.psql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
async def receiver():
    async with (
        Nameserver({HOST: [RECEIVER], SHAKY_HOST: [SHAKY_RECEIVER]}).serving(NAMESERVER),
        Receiver(HOST).serving(RECEIVER) as receiver,
    ):
        yield receiver


@pytest.fixture
async def start(url, receiver):
    """Starts a replica with these policy settings. With `guard`, it runs a PushGuard beside its CallbackClient."""
    started = []

    async def start(guard=False, **policy):
        arguments = (
            Path(__file__).with_name("replica.py"),
            url,
            OLD,
            json.dumps({"resolver": [NAMESERVER], **policy}),
            "guard" * guard,
        )
        env, pipe = os.environ | {"SSL_CERT_FILE": str(authority.certificate())}, asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=env, stdin=pipe, stdout=pipe)
        started.append(process)
        replica = Replica(process)
        assert await replica.hear() == "ready"
        return replica

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.communicate()
