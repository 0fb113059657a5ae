"""Secrets stay out of the SDK's logs however it words a line. The real lines are in tests/integration/client."""

import logging

import pytest
from google.protobuf.json_format import ParseError

from executor_client.a2a.redaction import redacting

BODY = {"params": {"url": "https://hooks.example.com/SECRET", "token": "SECRET"}}
LOGGERS = [
    "a2a.server.routes.rest_dispatcher",
    "a2a.compat.v0_3.rest_adapter",
    "a2a.server.request_handlers.grpc_handler",
]


@pytest.fixture(params=LOGGERS)
def logger(request, caplog):
    caplog.set_level(logging.DEBUG)
    with redacting():
        yield logging.getLogger(request.param)


@pytest.mark.parametrize(
    "line",
    [
        ("Got %s", BODY),
        ("Got %r from %s", [BODY], "someone"),
        ("Got %(params)s", BODY),
        ("Payload was %s (%d bytes)", str(BODY).encode(), 70),
        ("Cannot read it: %s", ParseError("Failed to parse scheme field: SECRET")),
        ("Calling back %s", BODY["params"]["url"]),
        (f"Incoming {BODY}",),
        (f"Incoming {BODY} from %s", "someone"),
        (f"Calling back {BODY['params']['url']}",),
        ("Bad token: SECRET",),
        ("Bad token: %s", "SECRET"),
    ],
    ids=range(11),
)
def test_a_reworded_line_leaks_nothing(logger, caplog, line):
    logger.debug(*line)
    assert "[withheld]" in caplog.text
    assert "SECRET" not in caplog.text


def test_an_error_keeps_its_type_and_stack_but_not_the_text_of_its_cause(logger, caplog):
    try:
        raise RuntimeError("while reading") from ParseError("SECRET".lower())
    except RuntimeError:
        logger.exception("Something new")
    assert "secret" not in caplog.text
    assert "RuntimeError: [withheld]" in caplog.text
    assert "test_redaction.py" in caplog.text


def test_other_lines_and_errors_are_left_alone(logger, caplog):
    logger.warning("Request Error (ID: %s): Code=%s, Message='%s'%s", 7, -32001, "Task not found", "")
    logger.error("Agent execution failed", exc_info=KeyError("model"))
    assert caplog.messages[0] == "Request Error (ID: 7): Code=-32001, Message='Task not found'"
    assert "KeyError: 'model'" in caplog.text
