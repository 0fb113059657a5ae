"""What the composer remembers about a parcel, to learn from the receiver's answer."""

from typing import NamedTuple

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task

from executor_client.delivery.outbox import Receiver


class Notes(NamedTuple):
    message: PushNotificationEvent
    """What plugins are shown."""
    if_delivered: Receiver
    if_lost: Receiver
    if_too_large: Receiver | None = None
    """For a 413, if the same can be said in smaller requests."""
    if_not_understood: Receiver | None = None
    """For a 400 or a 422, if the same can be said in the events as they were published."""
    task: Task | None = None
    """In the body for protocol 0.3."""
