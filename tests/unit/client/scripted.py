"""An a2a-sdk agent that does what its message says."""

import asyncio
from uuid import uuid4

from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Message, Role, SendMessageConfiguration, SendMessageRequest

CARD = AgentCard(name="Scripted", capabilities=AgentCapabilities(streaming=True, push_notifications=True))


class Scripted(AgentExecutor):
    async def execute(self, context, event_queue):
        order = context.get_user_input()
        if order == "reply":
            await event_queue.enqueue_event(new_text_message("no task"))
            return
        if order == "dawdle":
            await asyncio.sleep(1800)
        if order == "raise at once":
            raise RuntimeError("as told")
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        if order == "wait":
            await updater.requires_input()
            return
        await updater.start_work()
        if order == "raise":
            raise RuntimeError("as told")
        await updater.add_artifact([new_text_part("result")])
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def message(order, config=None, task_id=None):
    said = Message(message_id=uuid4().hex, role=Role.ROLE_USER, parts=[new_text_part(order)], task_id=task_id)
    return SendMessageRequest(
        message=said, configuration=SendMessageConfiguration(task_push_notification_config=config)
    )
