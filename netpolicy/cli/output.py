"""A result goes to standard output, and a remark to standard error."""

import json
import sys


def show(as_json: bool, data: object, *lines: str) -> None:
    print(json.dumps(data, indent=2) if as_json else "\n".join(lines))


def note(message: str) -> None:
    print("netpolicy:", *message.split(), file=sys.stderr)


def explain(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
