"""The base install is thin. Whatever needs more says which extra brings it."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ImportError):
    pass


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"in a clone of a2a-callback-guard, run pip install '.[{extra}]'"
        raise MissingExtra(f"{error.name} is missing; {advice}", name=error.name) from None
