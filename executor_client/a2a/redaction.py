"""Keeps request bodies out of the SDK's log records and spans, since a body may hold a callback's URL and secrets.

The SDK logs each JSON-RPC body at DEBUG, and quotes from a body that it cannot parse in logs and in span errors. We do
not look for those lines, whose wording may change. Whatever the SDK's request-reading packages log, or any of its spans
records, is judged by its content: a collection, or text that holds a URL or speaks of parsing or of a callback's
fields, is withheld.

Invariant: no record or span is dropped, and no level or handler is changed. A withheld error keeps its type and its
stack.
"""

import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import a2a
from a2a.utils import telemetry
from opentelemetry.trace import NoOpTracer, ProxyTracer

_PACKAGES = ("server/apps", "server/routes", "server/request_handlers", "compat", "utils")  # of either SDK
_SENSITIVE = re.compile(
    r"://|token|credential|authentication|authorization|push_?notification_?config"
    r"|\burl\b|\bpars(e|ing)|validation err",
    re.IGNORECASE,
)
_WITHHELD = "[withheld]"
_RECORDING_NOTHING = (ProxyTracer, NoOpTracer)


class Withheld(Exception):
    """Stands in for an error in a span."""


def _is_sensitive(error: BaseException | None) -> bool:
    """Whether its text is, or that of an error which it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if type(error).__name__ in ("ParseError", "ValidationError") or _SENSITIVE.search(str(error)):
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def _safe(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping | list | tuple | set | bytes) or _SENSITIVE.search(text := str(value)):
        return _WITHHELD
    return ascii(text)[1:-1] if isinstance(value, str) else value


class _Redact(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        message = str(record.msg)
        # Values follow a colon, a quote or a bracket, whether they are arguments or were formatted into the message.
        if _SENSITIVE.search(message) and (opening := re.search(r"[:=\"'{\[%]", message)):
            record.msg, record.args = f"{message[: opening.start()].rstrip()}: {_WITHHELD}", ()
        elif isinstance(record.args, Mapping):  # logging unpacks a lone dict
            record.args = dict.fromkeys(record.args, _WITHHELD) if "%(" in message else (_WITHHELD,)
        elif record.args:
            record.args = tuple(map(_safe, record.args))
        if record.exc_info and (error := record.exc_info[1]) and _is_sensitive(error):
            _withhold(error, record)
        return True


class _RedactEscapedErrors(logging.Filter):
    """For the web server's log. An error in a stream that has begun escapes a2a-sdk 0.3, and may quote the request."""

    def filter(self, record: logging.LogRecord) -> bool:
        for error in _ungrouped(record.exc_info[1] if record.exc_info else None):
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
            if _is_sensitive(error) and any(module.startswith("a2a.") for module in modules):
                _withhold(error, record)
        return True


def _ungrouped(error: BaseException | None) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [each for member in error.exceptions for each in _ungrouped(member)]
    return [] if error is None else [error]


def _withhold(error: BaseException, record: logging.LogRecord) -> None:
    stack = "".join(traceback.format_tb(error.__traceback__))
    record.exc_info = None
    record.exc_text = f"Traceback (most recent call last):\n{stack}{type(error).__name__}: {_WITHHELD}"


class _Proxy:
    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


class _Span(_Proxy):
    has_withheld = False

    def record_exception(self, error: BaseException, *arguments: Any, **keywords: Any) -> None:
        if _is_sensitive(error):
            self.has_withheld = True
            error = Withheld(type(error).__name__).with_traceback(error.__traceback__)
        self.wrapped.record_exception(error, *arguments, **keywords)

    def set_status(self, status: Any, description: str | None = None) -> None:
        if description and (self.has_withheld or _SENSITIVE.search(description)):
            description = _WITHHELD
        self.wrapped.set_status(status, description)


class _SpanContext(_Proxy):
    def __enter__(self) -> Any:
        span = self.wrapped.__enter__()
        self._span = _Span(span) if span.is_recording() else None
        return self._span or span

    def __exit__(self, *error: Any) -> Any:
        if self._span and self._span.has_withheld:  # under a2a-sdk 0.3, the span would now record the error itself
            error = None, None, None
        return self.wrapped.__exit__(*error)


class _Tracer(_Proxy):
    def start_as_current_span(self, *arguments: Any, **keywords: Any) -> _SpanContext:
        return _SpanContext(self.wrapped.start_as_current_span(*arguments, **keywords))


class _Tracing(_Proxy):
    """In place of the `opentelemetry.trace` that the SDK's tracing decorators use."""

    users = 0

    def get_tracer(self, *arguments: Any, **keywords: Any) -> Any:
        tracer = self.wrapped.get_tracer(*arguments, **keywords)
        return tracer if type(tracer) in _RECORDING_NOTHING else _Tracer(tracer)


@contextmanager
def _redacting_spans() -> Iterator[None]:
    names = vars(telemetry)
    if "trace" not in names:  # the SDK has announced the end of these decorators
        yield
        return
    if not isinstance(tracing := names["trace"], _Tracing):
        tracing = names["trace"] = _Tracing(tracing)
    tracing.users += 1
    try:
        yield
    finally:
        tracing.users -= 1
        if not tracing.users:
            names["trace"] = tracing.wrapped


def _logger_names() -> Iterator[str]:
    """From the files, since a module that is not imported yet has no logger, and a filter does not reach children."""
    root = Path(a2a.__file__).parent
    for package in _PACKAGES:
        for file in (root / package).rglob("*.py"):
            yield ".".join(("a2a", *file.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")


@contextmanager
def redacting() -> Iterator[None]:
    filters = dict.fromkeys(_logger_names(), _Redact()) | {"uvicorn.error": _RedactEscapedErrors()}
    with ExitStack() as installed:
        installed.enter_context(_redacting_spans())
        for name, redact in filters.items():
            logger = logging.getLogger(name)
            logger.addFilter(redact)
            installed.callback(logger.removeFilter, redact)
        yield
