"""What the dispatcher knows of one task."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from executor_client.delivery.backlog import Account, Backlog
from executor_client.delivery.lane import Lane
from executor_client.delivery.line import TaskUsage
from executor_client.store import Key

Render = Callable[[str], bytes]
"""Gives an event's body for a protocol version."""


@dataclass(slots=True, eq=False, repr=False)
class TaskDelivery:
    id: str
    account: Account
    inbox: Backlog
    """Events that wait for the store to say who gets them."""
    usage: TaskUsage = field(default_factory=TaskUsage)
    lanes: dict[Key, Lane] = field(default_factory=dict)
    callbacks: tuple[Key, ...] = ()
    """Those that the outbox has heard of."""
    renders: dict[int, Render] | None = None
    """For events in the inbox that have no body yet."""
    registered_after: dict[Key, int] | None = None
    """For a new callback: the last event in the inbox that came before it."""
    last_content: int = 0
    """The last event to leave the inbox whose content a new callback would lack, and the task store holds."""
    has_ended: bool = False
    """Its callbacks are to be finished once everything is out."""
    is_finished: bool = False
    was_registered: bool = False
    """It was given a callback in this process."""
    may_have_callbacks: bool = True
    next_read: float = 0
    """Before this time, the store is not asked again about a task that had no callback."""
    timer: asyncio.TimerHandle | None = None
    needs_store: bool = False
    """It is in line for a call to the store, or in one."""
    is_failing_to_store: bool = False
    """Its last call to the store failed."""
    moved: asyncio.Event | None = None
    """Wakes a publisher that waits for receivers."""
    store_answered: asyncio.Event | None = None
    """Wakes one that waits for its event to be stored."""

    def on_store_answered(self) -> None:
        if self.store_answered:
            self.store_answered.set()
            self.store_answered = None
