"""Show what receivers have heard, and resend what was given up. The database and its keys come from the environment."""

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict

from executor_client.delivery.status import CallbackStatus
from executor_client.sql import FailedDelivery, SqlStore
from netpolicy.core.errors import GuardError

_VARIABLES = "CALLBACK_DATABASE_URL", "CALLBACK_KEYS"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m executor_client.sql", description=f"{__doc__} Set {' and '.join(_VARIABLES)}."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    showing = commands.add_parser("status", help="print one line of JSON for each of a task's callbacks")
    showing.add_argument("--task", metavar="ID", required=True)
    listing = commands.add_parser("list", help="print one line of JSON for each failure, oldest first")
    listing.add_argument("--task", metavar="ID", help="only this task's")
    resending = commands.add_parser("resend", help="queue failures again, for the running agent to deliver")
    which = resending.add_mutually_exclusive_group(required=True)
    which.add_argument("ids", nargs="*", default=[], metavar="DELIVERY_ID")
    which.add_argument("--task", metavar="ID", help="all of this task's")
    which.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        parser.error(f"set {' and '.join(missing)}, as for the agent")
    return arguments


def _print(record: CallbackStatus | FailedDelivery) -> None:
    print(json.dumps(asdict(record), default=lambda time: time.isoformat(timespec="seconds")))


def _show(task_id: str, statuses: Sequence[CallbackStatus]) -> int:
    for status in statuses:
        _print(status)
    if not statuses:
        print(f"task {task_id!a} has no callback: it never had one, or they were deleted or pruned", file=sys.stderr)
    return 0 if statuses else 1


async def _run(arguments: argparse.Namespace) -> int:
    url, keys = (os.environ[name] for name in _VARIABLES)
    async with SqlStore(url, keys=keys).without_pruning(may_create=False) as store:
        if arguments.command == "status":
            return _show(arguments.task, await store.status(arguments.task))
        if arguments.command == "list":
            async for failure in store.failures(arguments.task):
                _print(failure)
            return 0
        wanted = arguments.ids or [failure.delivery_id async for failure in store.failures(arguments.task)]
        queued = await store.resend(wanted)
    print(f"{len(queued)} queued again")
    for missing in (unknown := sorted({*wanted} - {*queued})):
        print(
            f"{missing!a} is not among the failures: it was resent, it expired, or its callback is gone",
            file=sys.stderr,
        )
    return 1 if unknown else 0


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `list | head`
    try:
        sys.exit(asyncio.run(_run(_arguments())))
    except GuardError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
