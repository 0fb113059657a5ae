import asyncio
import logging
import subprocess
import sys

import pytest
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from executor_client import CallbackClient, CallbackRejected, Outcome, Report
from executor_client.core.report import Reporter
from netpolicy import Category
from tests.unit.client.rig import HOST, URL, Rig, anyone


def points(reader, name):
    exported = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    return next(metric.data.data_points for metric in exported if metric.name == name)


async def test_each_outcome_reaches_the_log_the_hook_and_the_counter(clock, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "executor_client")
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics, "get_meter", MeterProvider([reader]).get_meter)
    async with Rig(clock) as rig:
        with pytest.raises(CallbackRejected):
            await rig.register(host="10.0.0.1")
        await rig.register()
        rig.replies = [503]
        rig.publish("task", b"{}")

    assert rig.reports == [
        Report("registration", Category.PRIVATE, "task", "config"),
        Report("registration", Outcome.REGISTERED, "task", "config"),
        Report("retry", Outcome.RECEIVER_UNAVAILABLE, "task", "config", 1, 503),
        Report("delivery", Outcome.DELIVERED, "task", "config", 2, 204),
    ]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO", "WARNING", "INFO"]
    assert (
        caplog.messages[0] == "stage=registration category=private task='task' config='config' attempts=0 status=None"
    )
    counted = [(dict(point.attributes), point.value) for point in points(reader, "a2a.callback.outcomes")]
    assert counted == [
        ({"stage": report.stage, "category": report.category, "last": "false"}, 1) for report in rig.reports
    ]


async def test_the_queues_depth_and_delay_are_exported(clock, monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics, "get_meter", MeterProvider([reader]).get_meter)
    async with Rig(clock) as rig:
        await rig.register()
        rig.delays[HOST] = 1
        for _ in range(3):
            rig.publish("task", bytes(10_000))
        await asyncio.sleep(1.5)
        assert points(reader, "a2a.callback.queue.depth")[0].value == 2
        assert 20_000 < points(reader, "a2a.callback.queue.size")[0].value < 25_000
        await rig.flush()
        assert [points(reader, f"a2a.callback.queue.{name}")[0].value for name in ("depth", "size")] == [0, 0]
    [delay] = points(reader, "a2a.callback.delay")
    assert (delay.count, delay.min, delay.max) == (3, pytest.approx(1), pytest.approx(3))


async def test_a_loss_is_reported_with_its_kind_and_whether_it_was_the_last(rig, caplog):
    await rig.register()
    rig.replies = [503] * 6
    rig.publish("task", b"1")
    rig.publish("task", b"2", final=True)
    await rig.settle()
    lost = [(report.kind, report.last) for report in rig.reports if report.stage == "delivery"]
    assert lost == [("opaque", False), ("opaque", True)]
    assert caplog.messages[-1].endswith(
        f"attempts=3 status=503 delivery={rig.reports[-1].delivery_id} kind=opaque last=True"
    )


@pytest.mark.parametrize(
    "forged", ["a\nstage=delivery", "a\rb", "a\u2028b", "\x1b[2J", "%s", "x" * 10_000], ids=range(6)
)
def test_an_id_cannot_forge_a_log_line(caplog, forged):
    Reporter(None)(Report("registration", Outcome.NOT_AUTHORIZED, forged, forged))
    [line] = caplog.messages
    assert line.isascii() and line.isprintable() and len(line) < 1000


async def test_an_unexpected_error_is_logged_by_its_type_alone(rig, caplog):
    async def broken(host, addresses):
        raise RuntimeError(URL)

    await rig.register()
    rig.internet.connect = broken
    rig.publish("task", b"{}")
    await rig.flush()
    assert rig.outcomes() == [Outcome.INTERNAL_ERROR]
    assert "RuntimeError" in caplog.text
    assert HOST not in caplog.text


def test_a_hook_that_raises_is_contained(caplog):
    Reporter(lambda report: 1 / 0)(Report("delivery", Outcome.DELIVERED, "task", "config"))
    assert "on_report raised ZeroDivisionError" in caplog.text


def test_a_hook_that_would_never_be_awaited_is_refused():
    with pytest.raises(TypeError, match="plain function"):
        CallbackClient(anyone, on_report=anyone)


def test_the_client_works_without_the_sdk_and_the_adapter_names_its_extra():
    script = (
        "import sys; sys.modules['a2a'] = None; import executor_client.testing; print('ok'); import executor_client.a2a"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "ok\n"
    assert "pip install '.[a2a]'" in result.stderr
