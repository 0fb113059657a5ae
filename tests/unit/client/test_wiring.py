"""A guard that is set up wrongly, or beside the wrong SDK, says so."""

from contextlib import aclosing
from importlib import metadata

import pytest
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.types import TaskPushNotificationConfig
from a2a.utils.errors import InternalError

from executor_client.a2a.versions import is_sdk_0_3
from tests.unit.client.guard_rig import Guard, caller
from tests.unit.client.rig import URL
from tests.unit.client.scripted import CARD, Scripted, message

CONFIG = TaskPushNotificationConfig(task_id="task", url=URL)


@pytest.mark.parametrize("kind", [DefaultRequestHandler, LegacyRequestHandler])
@pytest.mark.parametrize("missing", ["push_sender", "request_context_builder"])
async def test_a_handler_with_some_of_the_options_is_told_what_it_lacks(clock, caplog, kind, missing):
    async with Guard() as guard:
        await guard.add_task(caller())
        handler = kind(Scripted(), guard.tasks, CARD, **guard.handler_options | {missing: None})
        with pytest.raises(InternalError, match=f"without its {missing};"):
            await handler.on_message_send(message("finish", CONFIG), caller())
        with pytest.raises(InternalError, match=f"without its {missing};"):
            await handler.on_create_task_push_notification_config(CONFIG, caller())
    assert "**guard.handler_options" in caplog.text
    assert guard.reports == []


async def test_an_application_may_wrap_the_sender(clock):
    class Wrapped:
        async def send_notification(self, *arguments):
            await guard.sender.send_notification(*arguments)

    async with Guard() as guard:
        options = guard.handler_options | {"push_sender": Wrapped()}
        async with aclosing(DefaultRequestHandler(Scripted(), guard.tasks, CARD, **options)) as handler:
            await handler.on_message_send(message("finish", CONFIG), caller())
        assert await guard.states() == ["SUBMITTED", "WORKING", "COMPLETED"]


@pytest.mark.parametrize(
    ("version", "is_old"), [("0.3.26", True), ("0.3.100.post1", True), ("1.4.1", False), ("1.10.0rc1", False)]
)
def test_a_supported_sdk_gets_its_adapter(monkeypatch, version, is_old):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    assert is_sdk_0_3() is is_old


@pytest.mark.parametrize("version", ["0.2.16", "0.3.0", "0.4.0", "1.0.0a1", "1.4.0", "2.0.0"])
def test_any_other_sdk_is_named(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=f"does not support a2a-sdk {version}; install"):
        is_sdk_0_3()
