"""docs/testing.md, run as it is written. Its steps for a laptop need sockets, and are in tests/integration/client."""

from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from examples.agent.agent import Shouter, card
from executor_client.a2a import PushGuard
from tests.lab.manual import blocks
from tests.unit.manual.test_examples import URL, run, send_a_message

*_, IN_THE_SAME_PROCESS, IN_A_TEST = blocks("docs/testing.md", "python")


def running_on(task_store):
    async def run_a_task(guard, callback_url):
        await send_a_message(DefaultRequestHandler(Shouter(), task_store, card, **guard.handler_options), callback_url)

    return run_a_task


async def test_in_a_users_own_test():
    task_store = InMemoryTaskStore()
    names = await run(IN_A_TEST, task_store=task_store, run_a_task=running_on(task_store))
    assert b"HELLO" in b"".join(request.content for request in names["internet"].requests)


async def test_a_receiver_in_the_same_process():
    async def receive(request):
        events.append(await request.json())
        return JSONResponse({})

    events, reports, task_store = [], [], InMemoryTaskStore()
    exec(IN_THE_SAME_PROCESS, names := {"receiver_app": Starlette(routes=[Route("/a2a", receive, methods=["POST"])])})
    async with PushGuard(task_store, network=names["internet"], on_report=reports.append) as guard:
        await running_on(task_store)(guard, URL)
    assert "TASK_STATE_COMPLETED" in str(events[-1])
    assert {report.category for report in reports} == {"registered", "delivered"}
