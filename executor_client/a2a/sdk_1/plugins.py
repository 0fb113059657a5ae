"""Runs the SDK's push plugins around an attempt.

A plugin is shown the event that the request carries. A request of protocol 0.3 carries the whole task, so the plugin is
also asked about each artifact in it, and those that it skips are left out.

Invariants: a plugin decides whether a request goes, and adds headers. It cannot change the destination, the framing or
the delivery's id. Each `before_push_send` is followed by one `on_push_sent`. No error that it is given holds a URL.
"""

import asyncio
import json
from dataclasses import dataclass

from a2a.plugins import PluginManager, PushRequest, PushResult
from a2a.server.tasks.push_notification_sender import PushNotificationEvent

from executor_client.a2a.sdk_1.bodies import Shown, update_of
from executor_client.a2a.whole_tasks import to_json
from executor_client.core.attempt import Reply
from executor_client.core.callbacks import Callback
from executor_client.core.headers import Headers, added_headers
from executor_client.core.outcome import AttemptFailed, Outcome, outcome_of
from executor_client.core.report import log_bug
from executor_client.delivery.composer import Post


@dataclass(repr=False)
class PushHooks:
    plugins: PluginManager
    seconds: float
    """For the hooks before an attempt, and again for those after it."""

    async def send(self, callback: Callback, shown: Shown, headers: Headers, body: bytes, post: Post) -> Reply:
        clock = asyncio.get_running_loop().time
        asked: list[PushRequest] = []

        async def is_allowed(message: PushNotificationEvent) -> bool:
            as_text = {name.decode(): value.decode() for name, value in headers}
            asked.append(request := PushRequest(callback.key.task_id, callback.url, as_text, message))
            await self.plugins.before_push_send(request)
            return not request.skip

        started, status, error = None, None, None
        try:
            try:
                async with asyncio.timeout(self.seconds):
                    if await is_allowed(shown.message) and shown.task:
                        task = json.loads(body)
                        updates = {each.artifact_id: update_of(shown.task, each) for each in shown.task.artifacts}
                        sent = task.pop("artifacts", ())
                        allowed = [each for each in sent if await is_allowed(updates[each["artifactId"]])]
                        body = to_json(task | {"artifacts": allowed} if allowed else task)
            except Exception as raised:
                error = raised
                log_bug("a push plugin's before_push_send", raised)
                raise AttemptFailed(Outcome.PLUGIN_FAILED) from None
            if asked[0].skip:
                raise AttemptFailed(Outcome.SKIPPED)
            checked = added_headers(asked[0].headers)
            started = clock()
            reply = await post(checked, body)
            status = reply.status
            if (outcome := outcome_of(status)) is not Outcome.DELIVERED:
                error = AttemptFailed(outcome)
        except Exception as raised:
            await self._tell(asked, 0 if started is None else clock() - started, None, error or raised)
            raise
        await self._tell(asked, clock() - started, status, error)
        return reply

    async def _tell(
        self, asked: list[PushRequest], seconds: float, status: int | None, error: Exception | None
    ) -> None:
        try:
            async with asyncio.timeout(self.seconds):
                for request in asked:
                    skipped = PushResult(request, 0.0, None, None, skipped=True)
                    await self.plugins.on_push_sent(
                        skipped if request.skip else PushResult(request, seconds, status, error)
                    )
        except Exception as raised:
            log_bug("a push plugin's on_push_sent", raised)
