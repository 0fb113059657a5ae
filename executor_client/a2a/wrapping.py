"""Wraps a task store's methods, on that very object.

The SDK tells a push sender of only some changes, and never of a deletion. Its observer plugins see more, but only under
one of its handlers. What all have in common is the task store.

Invariant: the store's own method gets the same arguments, and gives the same result and errors.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

Method = Callable[..., Awaitable[Any]]


def replace_method(task_store: object, name: str, method: Method) -> None:
    try:
        setattr(task_store, name, method)
    except (AttributeError, TypeError):
        raise TypeError(
            f"PushGuard must wrap the task store's `{name}`, which a {type(task_store).__name__} does not allow; "
            "use a subclass that is not frozen and has no __slots__"
        ) from None


@contextmanager
def wrapping(task_store: object, name: str, wrapper: Method) -> Iterator[None]:
    """`wrapper` is given the store's own method first. If others have wrapped it since, ours stays and does nothing."""
    own, is_active = getattr(task_store, name), True

    async def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return await (wrapper(own, *arguments, **keywords) if is_active else own(*arguments, **keywords))

    replace_method(task_store, name, wrapped)
    try:
        yield
    finally:
        is_active = False
        if getattr(task_store, name) is wrapped:
            setattr(task_store, name, own)
