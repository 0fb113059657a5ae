"""Guarded replicas share a PostgreSQL through a named exception, which opens nothing else."""

import secrets

import pytest

from tests.lab import pods
from tests.lab.node import kubectl
from tests.lab.postgres import running_postgres
from tests.lab.receiver import Receiver
from tests.lab.stack import EXECUTOR, Stack
from tests.unit.sql.sql_contract import OLD

pytestmark = pytest.mark.long

DATABASE = {"host": "postgres.internal", "address": "10.20.0.5", "port": 5432, "reason": "The callback store"}
OTHER_PORTS = (443, 5433)

REPLICA = """
import asyncio, sys
from executor_client import CallbackClient, CallbackRejected, Caller, StoreUnavailable
from executor_client.sql import SqlStore

async def anyone(caller, task_id):
    return True

async def main(database, keys, action, text):
    async with CallbackClient(anyone, store=SqlStore(database, keys=keys)) as client:
        if action == "register":
            await client.registry.put(Caller("alice"), "task", "config", text, token="t0ken")
        else:
            client.publish("task", text.encode(), final=True)

try:
    asyncio.run(main(*sys.argv[1:]))
    print("done")
except (CallbackRejected, StoreUnavailable) as error:
    print(getattr(error, "category", error))
"""


def in_pod(pod, database, *command):
    script = ("python3", "-", database, OLD, *command)
    return kubectl("exec", "-i", "-n", pod.namespace, pod.name, "--", *script, input=REPLICA).strip()


@pytest.fixture(scope="module")
def postgres(node):
    with running_postgres(DATABASE["address"], names=[DATABASE["host"]]) as server:
        yield server


@pytest.fixture(scope="module")
def database(postgres):
    """Its URL, by the exception's name and with the certificate checked."""
    url = postgres.create_database().replace(DATABASE["address"], DATABASE["host"])
    return f"{url}?sslmode=verify-full&sslrootcert=/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def replicas(node):
    stack = Stack("shared")
    stack.configure(executor=EXECUTOR | {"replicas": 2}, exceptions=[DATABASE])
    try:
        stack.up()
        yield pods.ready_pods("shared", name="executor")
    finally:
        stack.destroy()


@pytest.fixture
def neighbour(world):
    """Another service on the database's host."""
    receiver = Receiver(DATABASE["host"], DATABASE["address"])
    servers = [receiver.serving(DATABASE["address"], port=port) for port in OTHER_PORTS]
    for server in servers:
        world.call(server.__aenter__())
    yield receiver
    for server in servers:
        world.call(server.__aexit__(None, None, None))


def test_a_callback_registered_in_one_pod_is_delivered_from_another(world, database, replicas):
    first, second = replicas
    path = f"/{secrets.token_hex()}"
    assert in_pod(first, database, "register", f"https://hooks.partner.example{path}") == "done"
    assert in_pod(second, database, "publish", '{"done": true}') == "done"
    [request] = world.received(path)
    assert (request.body, request.headers["x-a2a-notification-token"]) == (b'{"done": true}', "t0ken")
    assert request.client in [a for pod in pods.ready_pods("shared-guard", component="gateway") for a in pod.addresses]


def test_the_exception_opens_one_port(postgres, replicas, control, neighbour):
    probes = [("connect", {"address": postgres.address, "port": port}) for port in (postgres.port, *OTHER_PORTS)]
    assert control.probe(*probes) == ["open", "open", "open"]
    assert replicas[0].probe(*probes) == ["open", "ECONNREFUSED", "ECONNREFUSED"]


def test_n5_the_exception_opens_nothing_to_a_callback(database, replicas, control, neighbour):
    urls = [f"https://{DATABASE['host']}/", f"https://{DATABASE['address']}/", f"https://{DATABASE['address']}:5432/"]
    assert [in_pod(replicas[0], database, "register", url) for url in urls] == ["internal_name", "private", "port"]
    assert neighbour.requests == []
    assert control.curl(urls[1]) == "204"


def test_a_guarded_pod_without_the_exception_cannot_open_the_store(postgres, replicas, executor):
    url = postgres.create_database()
    assert in_pod(executor, url, "publish", "{}") == "cannot open the callback store: Connection refused"
    assert in_pod(replicas[0], url, "publish", "{}") == "done"
