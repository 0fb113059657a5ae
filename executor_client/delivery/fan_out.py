"""Adds a published event to one callback's queue, in the form that this callback needs. Nothing here does I/O."""

from executor_client.core.limits import Limits
from executor_client.core.outcome import Outcome
from executor_client.core.report import log_bug, logger
from executor_client.delivery.composer import Composer
from executor_client.delivery.events import NO_PUBLICATION, Event, Kind, Publication
from executor_client.delivery.queue import Queue


def fan_out(limits: Limits, composer: Composer, event: Event, queue: Queue, now: float) -> None:
    if not queue.accepts(event):
        return
    publication, task, kept = event.publication, event.task, NO_PUBLICATION
    body = _rendered(event, queue.callback.version) if publication.render else event.body
    if body is None or (event.kind is Kind.OPAQUE and len(body) > limits.payload_bytes):
        queue.sequence += 1
        queue.losses.append((Outcome.INTERNAL_ERROR if body is None else Outcome.PAYLOAD_TOO_LARGE, event))
        return
    if composer.wants_latest_only(queue.callback):
        if publication.is_outdated:
            return
        kept, in_use = Publication(get_task=publication.get_task), queue.in_use
        for old in [each for each in queue.events.values() if each.is_replaceable and each.position not in in_use]:
            queue.remove(old)
    elif publication.get_task and queue.wants_task and event.recoverable:
        queue.wants_task = False
        if len(whole := publication.get_task()) <= min(limits.payload_bytes, limits.queue_bytes // 4):
            task = whole
    size, position = len(body) + len(task), queue.last_position + 1
    queued = event._replace(body=body, size=size, task=task, publication=kept, position=position)
    queue.add(queued if event.is_replaceable else queued.with_task(), now)  # progress may be replaced before it is sent


def _rendered(event: Event, version: str) -> bytes | None:
    try:
        body: object = event.publication.render(version) if event.publication.render else event.body
    except Exception as error:
        log_bug("a body function", error)
        return None
    if isinstance(body, bytes):
        return body
    logger.error("a body function must return bytes, not %s", type(body).__name__)
    return None
