"""examples/production as two replicas, set up and started by the commands of docs/production.md."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import tomllib
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import distribution
from itertools import cycle
from uuid import uuid4

import grpc
import httpx
import pytest
import pytest_asyncio
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from packaging.requirements import Requirement

from examples.receiver.folding import fold
from executor_client.signing import Rejected, Verifier
from executor_client.sql import SqlStore
from tests.lab import REPOSITORY, authority
from tests.lab.manual import blocks, text
from tests.lab.nameserver import Nameserver
from tests.lab.postgres import running_postgres
from tests.lab.receiver import Receiver, no_content

PAGE = "docs/production.md"
INSTALL, SETTINGS, START, SEND = blocks(f"{PAGE}#running-it", "sh")
[WORKER] = blocks("docs/client.md#a-worker-without-asyncio", "python")

HOST, CALLBACK_URL = "hooks.example.com", "https://hooks.example.com/a2a"
RECEIVER, NAMESERVER, DATABASE, COLLECTOR = "151.101.9.7", "10.21.0.53", "10.21.0.6", "127.0.0.1:14317"
WORKING, COMPLETED, FAILED, CANCELED = (f"TASK_STATE_{name}" for name in ("WORKING", "COMPLETED", "FAILED", "CANCELED"))
TASK_NOT_FOUND = -32001
PATIENCE = 120  # seconds, so that a busy machine decides nothing

# One message is done within the grace period, and the other outlasts any test.
GRACE_SECONDS, SECONDS_PER_WORD = 3, 0.5
SHORT, ENDLESS = "two words", "word " * 2000

in_the_modules_loop = pytest.mark.asyncio(loop_scope="module")


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def output_of(*command, env):
    done = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def state_of(task):
    return task.get("status", {}).get("state")


def message(words, *, wait=False, **fields):
    return {
        "message": {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": words}], **fields},
        "configuration": {"returnImmediately": not wait, "taskPushNotificationConfig": {"url": CALLBACK_URL}},
    }


class Replica:
    def __init__(self, port, env, log):
        self.port, self.env, self.log = port, env | {"PORT": str(port)}, log
        self.process = None
        self.open_requests = 0

    async def start(self):
        command = shlex.split(START.strip().removesuffix("&"))
        with self.log.open("a") as log:
            self.process = await asyncio.create_subprocess_exec(
                *command, env=self.env, cwd=REPOSITORY, stdout=log, stderr=log
            )
        async with asyncio.timeout(PATIENCE), httpx.AsyncClient(timeout=PATIENCE) as http:
            while True:
                assert self.process.returncode is None, self.log.read_text()
                try:
                    (await http.get(f"http://127.0.0.1:{self.port}/healthz")).raise_for_status()
                    return
                except httpx.ConnectError:
                    await asyncio.sleep(0.1)

    async def stop(self, how):
        if self.process and self.process.returncode is None:
            self.process.send_signal(how)
            await asyncio.wait_for(self.process.wait(), PATIENCE)


class RoundRobin(httpx.AsyncHTTPTransport):
    """A load balancer that never retries. A request with the extension `replica` goes straight to that one."""

    def __init__(self):
        super().__init__(limits=httpx.Limits(max_keepalive_connections=0))
        self.live = []

    async def handle_async_request(self, request):
        if replica := request.extensions.get("replica"):
            return await self._forward(request, replica)
        self.live.append(replica := self.live.pop(0))
        replica.open_requests += 1
        try:
            return await self._forward(request, replica)
        finally:
            replica.open_requests -= 1

    async def remove(self, replica):
        self.live.remove(replica)
        await until(lambda: replica.open_requests == 0)

    async def _forward(self, request, replica):
        request.url = request.url.copy_with(host="127.0.0.1", port=replica.port)
        return await super().handle_async_request(request)


class Caller:
    def __init__(self, http, token):
        self.http = http
        self.headers = {"A2A-Version": "1.0"} | ({"Authorization": f"Bearer {token}"} if token else {})

    async def post(self, method, params, replica=None):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.http.post("/", json=call, headers=self.headers, extensions={"replica": replica})

    async def call(self, method, params, replica=None):
        answer = (await self.post(method, params, replica)).raise_for_status().json()
        assert "result" in answer, answer
        return answer["result"]

    async def send(self, words, replica=None, **options):
        return (await self.call("SendMessage", message(words, **options), replica))["task"]

    async def stream(self, words, replica, **options):
        """The task as the stream leaves it."""
        task = {}
        for line in (await self.post("SendStreamingMessage", message(words, **options), replica)).text.splitlines():
            if line.startswith("data:"):
                task = fold(task, json.loads(line.removeprefix("data:"))["result"])
        return task

    async def tasks(self):
        found, params = {}, {"includeArtifacts": True}
        while True:
            page = await self.call("ListTasks", params)
            found |= {task["id"]: task for task in page["tasks"]}
            if not page["nextPageToken"]:
                return found
            params["pageToken"] = page["nextPageToken"]


class Inbox:
    """The receiver's reply. It folds into `tasks` only what the verifier accepts."""

    def __init__(self, verifier):
        self.verifier = verifier
        self.tasks, self.rejections = defaultdict(dict), []

    async def __call__(self, request, writer):
        try:
            async with self.verifier.receive(request.headers, request.body) as delivery:
                if not delivery.is_duplicate:
                    self.tasks[delivery.task_id] = fold(self.tasks[delivery.task_id], json.loads(request.body))
        except Rejected as rejection:
            self.rejections.append(str(rejection))
        await no_content(request, writer)

    def ids_in(self, *states):
        return {task_id for task_id, task in self.tasks.items() if state_of(task) in states}


class Collector(metrics_service_pb2_grpc.MetricsServiceServicer):
    """Takes OTLP over gRPC, and keeps each process's latest count of the ends that it delivered."""

    def __init__(self):
        self.delivered_ends = {}

    async def Export(self, request, context):
        wanted = {"stage": "delivery", "category": "delivered", "last": "true"}
        for exported in request.resource_metrics:
            process = self._strings(exported.resource.attributes)["service.instance.id"]
            for metric in (metric for scope in exported.scope_metrics for metric in scope.metrics):
                for point in metric.sum.data_points:
                    if metric.name == "a2a.callback.outcomes" and self._strings(point.attributes) == wanted:
                        self.delivered_ends[process] = point.as_int
        return metrics_service_pb2.ExportMetricsServiceResponse()

    @staticmethod
    def _strings(attributes):
        return {attribute.key: attribute.value.string_value for attribute in attributes}

    @asynccontextmanager
    async def serving(self, address):
        server = grpc.aio.server()
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(self, server)
        server.add_insecure_port(address)
        await server.start()
        try:
            yield
        finally:
            await server.stop(None)


class Deployment:
    def __init__(self, env, folder):
        self.env = env
        self.replicas = [Replica(port, env, folder / f"{port}.log") for port in (8080, 8081)]
        self.balancer = RoundRobin()
        self.http = httpx.AsyncClient(base_url=env["AGENT_URL"], transport=self.balancer, timeout=PATIENCE)
        self.alice, self.bob = (Caller(self.http, token) for token in json.loads(env["CALLER_TOKENS"]).values())
        jwks_url = f"{env['AGENT_URL']}.well-known/jwks.json"
        self.inbox = Inbox(Verifier(jwks_url, issuer=env["AGENT_URL"], url=CALLBACK_URL, http=self.http))
        self.receiver = Receiver(HOST, reply=self.inbox)
        self.collector = Collector()

    async def start(self, replica):
        await replica.start()
        self.balancer.live.append(replica)

    async def until_delivered(self, task_id):
        """Until the replica has also recorded that, and so holds no lease."""
        store = SqlStore(self.env["CALLBACK_DATABASE_URL"], keys=self.env["CALLBACK_KEYS"])
        async with asyncio.timeout(PATIENCE), store.without_pruning():
            while [status.state for status in await store.status(task_id)] != ["idle"]:  # noqa: ASYNC110
                await asyncio.sleep(0.05)


def network_env(folder, nameserver):
    policy = folder / "policy.yaml"
    policy.write_text(f"resolver: [{nameserver}]")
    return os.environ | {"NETPOLICY_FILE": str(policy), "SSL_CERT_FILE": str(authority.certificate())}


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """The page's settings, with the lab's database and collector, and a second caller."""
    network = network_env(tmp_path_factory.mktemp("policy"), NAMESERVER)
    printed = subprocess.check_output(["sh", "-ec", f"{SETTINGS}env -0"], env=network, text=True)
    settings = dict(variable.split("=", 1) for variable in printed.split("\0") if variable)
    with running_postgres(DATABASE) as postgres:
        url = f"{postgres.create_database()}?sslmode=verify-full&sslrootcert={authority.certificate()}"
        yield settings | {
            "CALLBACK_DATABASE_URL": url,
            "CALLER_TOKENS": json.dumps(json.loads(settings["CALLER_TOKENS"]) | {"bob": uuid4().hex}),
            "GRACE_SECONDS": str(GRACE_SECONDS),
            "SECONDS_PER_WORD": str(SECONDS_PER_WORD),
            "OTEL_METRIC_EXPORT_INTERVAL": "3600000",  # so that only a shutdown exports
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{COLLECTOR}",
        }


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def deployment(env, tmp_path_factory):
    deployment = Deployment(env, tmp_path_factory.mktemp("replicas"))
    async with AsyncExitStack() as running:
        await running.enter_async_context(Nameserver({HOST: [RECEIVER]}).serving(NAMESERVER))
        await running.enter_async_context(deployment.receiver.serving(RECEIVER))
        await running.enter_async_context(deployment.collector.serving(COLLECTOR))
        await running.enter_async_context(deployment.http)
        for replica in deployment.replicas:
            running.push_async_callback(replica.stop, signal.SIGKILL)
        await asyncio.gather(*map(deployment.start, deployment.replicas))  # together, on an empty database
        yield deployment


async def load(caller, sent, is_over):
    """Each message is read back, which the round-robin often sends to the other replica."""
    for words in cycle(["one", "two words"]):
        task = await caller.send(words)
        sent[task["id"]] = words
        await caller.call("GetTask", {"id": task["id"]})
        await asyncio.sleep(0.3)
        if is_over.is_set():
            return


async def restart(deployment, replica, expected, *, with_open_requests):
    """Stops the replica in the middle of several tasks, and adds to `expected` how each should end."""
    alice, inbox = deployment.alice, deployment.inbox
    await deployment.balancer.remove(replica)
    open_requests = []
    if with_open_requests:
        contexts = uuid4().hex, uuid4().hex
        open_requests.append(asyncio.create_task(alice.send(ENDLESS, replica, wait=True, contextId=contexts[0])))
        open_requests.append(asyncio.create_task(alice.stream(ENDLESS, replica, contextId=contexts[1])))
        await until(lambda: {task.get("contextId") for task in inbox.tasks.values()} >= set(contexts))
    canceled = await alice.send(ENDLESS, replica)
    await alice.call("CancelTask", {"id": canceled["id"]})  # at the other replica
    too_long = await alice.send(ENDLESS, replica)
    short = await alice.send(SHORT, replica)

    await replica.stop(signal.SIGTERM)

    ends = {canceled["id"]: CANCELED, too_long["id"]: FAILED, short["id"]: COMPLETED}
    for answer in await asyncio.gather(*open_requests):
        assert state_of(answer) == FAILED
        assert f'"{answer["status"]["message"]["parts"][0]["text"]}"' in text(PAGE)
        ends[answer["id"]] = FAILED
    assert {task_id: state_of(await alice.call("GetTask", {"id": task_id})) for task_id in ends} == ends
    expected.update(ends)
    await deployment.start(replica)


@in_the_modules_loop
async def test_a_rolling_restart_under_load_strands_no_task(deployment):
    alice, bob, inbox, (first, second) = deployment.alice, deployment.bob, deployment.inbox, deployment.replicas
    earlier = await alice.tasks() | await bob.tasks()
    sent, expected, is_over = {}, {}, asyncio.Event()
    async with asyncio.TaskGroup() as callers:  # in which any request that fails ends the test
        for caller in (alice, bob):
            callers.create_task(load(caller, sent, is_over))
        await until(lambda: len(sent) >= 4)
        # An open request keeps a replica alive by itself, so only one of them has any.
        await restart(deployment, first, expected, with_open_requests=True)
        await restart(deployment, second, expected, with_open_requests=False)
        is_over.set()

    expected |= dict.fromkeys(sent, COMPLETED)
    await until(lambda: inbox.ids_in(COMPLETED, FAILED, CANCELED) >= expected.keys())
    stored = await alice.tasks() | await bob.tasks()
    tasks = {task_id: task for task_id, task in stored.items() if task_id not in earlier}
    assert {task_id: state_of(task) for task_id, task in tasks.items()} == expected
    for task_id, task in tasks.items():
        heard = inbox.tasks[task_id]
        assert (heard["status"], heard.get("artifacts", [])) == (task["status"], task["artifacts"])
    for task_id, words in sent.items():
        assert tasks[task_id]["artifacts"][0]["parts"] == [{"text": words.upper()}]
    assert inbox.rejections == []

    delivered_ends = deployment.collector.delivered_ends
    assert len(delivered_ends) == 2  # the processes that were stopped
    assert 0 < sum(delivered_ends.values()) <= len(stored)
    for replica in deployment.replicas:
        log = replica.log.read_text()
        assert log.count("Application shutdown complete") == 1
        assert [line for line in log.splitlines() if line.startswith(("ERROR", "Traceback"))] == []


@in_the_modules_loop
async def test_only_its_caller_can_touch_a_task(deployment):
    alice, bob = deployment.alice, deployment.bob
    task_id = (await alice.send(ENDLESS))["id"]
    calls = {
        "GetTask": {"id": task_id},
        "CancelTask": {"id": task_id},
        "SubscribeToTask": {"id": task_id},
        "SendMessage": message(SHORT, taskId=task_id),
        "CreateTaskPushNotificationConfig": {"taskId": task_id, "url": f"https://{HOST}/bob"},
        "ListTaskPushNotificationConfigs": {"taskId": task_id},
        "DeleteTaskPushNotificationConfig": {"taskId": task_id, "id": task_id},
    }
    for replica in deployment.replicas:
        for method, params in calls.items():
            for token in (None, "wrong"):
                assert (await Caller(deployment.http, token).post(method, params, replica)).status_code == 401
            assert (await bob.post(method, params, replica)).json()["error"]["code"] == TASK_NOT_FOUND, method
        listed = await alice.call("ListTaskPushNotificationConfigs", {"taskId": task_id}, replica)
        assert [config["url"] for config in listed["configs"]] == [CALLBACK_URL]
    assert task_id not in await bob.tasks()
    assert state_of(await alice.call("CancelTask", {"id": task_id})) == CANCELED
    await until(lambda: task_id in deployment.inbox.ids_in(CANCELED))


@in_the_modules_loop
async def test_kill_9_leaves_a_task_working_until_its_caller_cancels_it(deployment):
    alice, inbox, (survivor, killed) = deployment.alice, deployment.inbox, deployment.replicas
    await deployment.balancer.remove(killed)
    task_id = (await alice.send(ENDLESS, killed))["id"]
    await until(lambda: task_id in inbox.ids_in(WORKING))
    await deployment.until_delivered(task_id)

    await killed.stop(signal.SIGKILL)
    await deployment.start(killed)
    later = await alice.send(SHORT, killed)
    await until(lambda: later["id"] in inbox.ids_in(COMPLETED))

    for replica in (survivor, killed):
        assert state_of(await alice.call("GetTask", {"id": task_id}, replica)) == WORKING
    assert state_of(inbox.tasks[task_id]) == WORKING
    assert state_of(await alice.call("CancelTask", {"id": task_id}, survivor)) == CANCELED
    await until(lambda: task_id in inbox.ids_in(CANCELED))


@in_the_modules_loop
async def test_the_pages_message_is_answered_and_its_receiver_hears(deployment):
    task = json.loads(await output_of("sh", "-ec", SEND, env=deployment.env))["result"]["task"]
    assert task["artifacts"][0]["parts"] == [{"text": "HELLO"}]
    await until(lambda: task["id"] in deployment.inbox.ids_in(COMPLETED))


@in_the_modules_loop
async def test_a_worker_without_asyncio(tmp_path):
    owns = "async def owns(caller, task_id):\n    return (caller.name, task_id) == ('alice', 'task-1')\n"
    nameserver, address = "10.21.0.54", "151.101.9.8"
    async with Nameserver({HOST: [address]}).serving(nameserver), Receiver(HOST).serving(address) as receiver:
        await output_of(sys.executable, "-c", owns + WORKER, env=network_env(tmp_path, nameserver))
    assert [(request.target, request.body) for request in receiver.requests] == [("/a2a", b'{"state": "completed"}')]


def test_the_page_installs_what_these_tests_run_on():
    pip, install, project, *others = shlex.split(INSTALL)
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert (pip, install) == ("pip", "install")
    assert Requirement(project.replace(".", "project")).extras <= extras.keys()
    for requirement in map(Requirement, others):
        assert requirement.extras <= set(distribution(requirement.name).metadata.get_all("Provides-Extra", []))
