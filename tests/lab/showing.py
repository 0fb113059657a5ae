"""What the quickstart and the demo share: callbacks through the example agent, and the table of results."""

from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tests.lab.example_agent import ask_agent, deliver


class Row(NamedTuple):
    right: bool
    attempt: str
    result: str


def delivered(world, agent, host, address):
    reached = deliver(world, agent, host).server
    return Row(reached == address, f"a callback to https://{host}/", f"delivered to {reached}")


def refused(agent, url, category):
    error = ask_agent(agent, url).get("error", {}).get("message", "accepted")
    right = f"({category})" in error
    return Row(right, f"a callback to {url}", f"denied by client: {category}" if right else error)


def show(heading, rows):
    """Gives the exit code."""
    table = Table("", heading, "Result", box=None, pad_edge=False)
    for row in rows:
        table.add_row(Text("ok", "green") if row.right else Text("WRONG", "bold red"), *map(Text, row[1:]))
    Console(width=130).print("", table, "")
    return 0 if all(row.right for row in rows) else 1
