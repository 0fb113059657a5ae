"""docs/reference.md shows every public name, as the code has it."""

import inspect
import re
import sys
import tomllib
from enum import Enum
from importlib import import_module

import pytest
import typer
from pydantic import BaseModel

from executor_client import CallbackClient, Caller
from executor_client.core.registry import Registry
from executor_client.testing import FakeInternet
from netpolicy.cli.app import app
from tests.lab import REPOSITORY
from tests.lab.manual import text

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
SECTIONS = dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#|\Z)", text("docs/reference.md"), re.MULTILINE | re.DOTALL))
INSTANCE_ATTRIBUTES = {"registry": Registry}  # a class does not show these


def first_cells(heading):
    return re.findall(r"^\| `([^`]+)`", SECTIONS.get(heading, ""), re.MULTILINE)


def python_rows(module):
    """Each as "await " or nothing, a dotted name, and its arguments in parentheses or nothing."""
    return [re.fullmatch(r"(await )?([\w.]+)(\(.*\))?", cell).groups("") for cell in first_cells(f"`{module}`")]


def modules_that_export():
    for path in (path for package in PACKAGES for path in sorted((REPOSITORY / package).rglob("*.py"))):
        if re.search(r"^__all__\b", path.read_text(), re.MULTILINE) and "sdk_0_3" not in path.parts:  # another SDK's
            yield ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")


def named(module, dotted):
    found = import_module(module)
    for name in dotted.split("."):
        found = INSTANCE_ATTRIBUTES.get(name) or getattr(found, name)
    return found


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


def shown_parameters(arguments, thing):
    """Defaults are evaluated in the module that defines the thing. `...` stands for whichever default it has."""
    shown = parameters(eval(f"lambda {arguments[1:-1]}: None", dict(vars(sys.modules[thing.__module__]))))
    real = {name: default for name, _, default in parameters(thing) if default is not inspect.Parameter.empty}
    return [(name, kind, real.get(name) if default is ... else default) for name, kind, default in shown]


ROWS = [(heading.strip("`"), *row) for heading in SECTIONS for row in python_rows(heading.strip("`"))]


@pytest.mark.parametrize("module", list(modules_that_export()))
def test_a_module_lists_exactly_its_exports(module):
    assert {name.partition(".")[0] for _, name, _ in python_rows(module)} == set(import_module(module).__all__)


@pytest.mark.parametrize(("module", "awaited", "name", "arguments"), ROWS, ids=[row[2] for row in ROWS])
def test_a_name_takes_the_arguments_that_are_shown(module, awaited, name, arguments):
    thing = named(module, name)
    assert bool(awaited) == inspect.iscoroutinefunction(thing)
    if not arguments:
        assert not callable(thing) or issubclass(thing, Enum | Exception)
    elif arguments.startswith("(**"):
        assert issubclass(thing, BaseModel)  # its fields have a table of their own
    else:
        assert shown_parameters(arguments, thing) == parameters(thing)


def test_every_extra_is_listed():
    assert set(first_cells("Installing")) == set(PROJECT["project"]["optional-dependencies"])


def test_every_command_is_listed_with_its_options():
    rows = re.findall(r"^\| `netpolicy (\w+).*\|(.*)\|$", SECTIONS["Commands"], re.MULTILINE)
    real = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("--")}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert {name: set(re.findall(r"`(.+?)`", options)) for name, options in rows} == real


async def test_every_header_of_a_callback_is_listed():
    async def anyone(caller, task_id):
        return True

    internet = FakeInternet({"hooks.example.com": ["93.184.216.34"]})
    async with CallbackClient(anyone, network=internet) as client:
        secrets = {"token": "t", "scheme": "Bearer", "credentials": "c", "version": "1.0"}
        await client.registry.put(Caller("alice"), "task", "config", "https://hooks.example.com/", **secrets)
        await client.send("task", b"{}", final=True)
    [request] = internet.requests
    assert set(request.headers) - {name.lower() for name in first_cells("Headers")} == {"host", "content-length"}
