"""The client beside the released version. Each version has a process, and they take turns."""

import inspect
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from benchmarks import contenders, isolation, outbox, scale, workloads
from benchmarks.stage import perform
from benchmarks.throughput import MANY_HOSTS, ONE_HOST, WAVE, burst
from executor_client import CallbackClient, Limits
from tests.lab import release
from tests.lab.postgres import running_postgres

VERSIONS = (release.LAST, "this one")
ROUNDS, EVENTS = 5, 3 * WAVE
STEADY_SECONDS = 10
BACKLOGS = ((10, 100), (100, 100))  # callbacks, and events for each


class Versions(ExitStack):
    def __init__(self):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "executor_client").symlink_to(release.source() / "executor_client")
        self._preambles = f"import sys; sys.path.insert(0, {str(folder)!r})", ""
        self._processes = [self.enter_context(self._process(each)) for each in self._preambles]
        released, ours = (each.submit(inspect.getfile, CallbackClient).result() for each in self._processes)
        assert released != ours, "the client was imported before the release could take its place"

    def run(self, version, function, *arguments):
        return self._processes[version].submit(perform, function, *arguments).result()

    def both(self, function, *arguments):
        return [self.run(version, function, *arguments) for version in (0, 1)]

    def afresh(self, version, function, *arguments):
        with self._process(self._preambles[version]) as process:
            return process.submit(perform, function, *arguments).result()

    @staticmethod
    def _process(preamble):
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=exec, initargs=(preamble,))


def show(name, released, ours, digits=2):
    print(f"{name:58}{released:10.{digits}f}{ours:10.{digits}f}{ours / released if released else 0:8.2f}")


def show_medians(name, rounds, figure, digits=2):
    """`figure` takes a round and a version."""
    show(name, *(median(figure(each, version) for each in rounds) for version in (0, 1)), digits)


def to_hosts(versions):
    for name, urls in (("one host", ONE_HOST), ("16 hosts", MANY_HOSTS)):
        rounds = [
            [
                *versions.both(burst, contenders.guard, urls, EVENTS),
                versions.run(number % 2, burst, contenders.stock, urls, EVENTS),
            ]
            for number in range(2 * ROUNDS)
        ]
        show_medians(f"{name}: deliveries a second", rounds, lambda each, version: 1 / each[version][0], 0)
        show_medians(f"{name}: x stock", rounds, lambda each, version: each[2][0] / each[version][0])
        show_medians(f"{name}: CPU for one, us", rounds, lambda each, version: 1e6 * each[version][1], 0)


def by_store(versions, postgres, folder):
    urls = {
        "memory": [None, None],
        "PostgreSQL": [postgres.create_database() for _ in VERSIONS],
        "SQLite": [f"sqlite:///{folder}/{version}.db" for version in (0, 1)],
    }

    def once(url, version, tasks, slots):
        return versions.run(version, burst, partial(outbox.guard, url, slots), [outbox.URL] * tasks, 2 * WAVE, tasks)

    for tasks, slots in outbox.LOADS:
        rounds = [
            {name: [once(own[version], version, tasks, slots) for version in (0, 1)] for name, own in urls.items()}
            for _ in range(ROUNDS)
        ]
        for name in urls:
            row = f"{tasks} tasks, {slots} slots, {name}"
            show_medians(f"{row}: a second", rounds, lambda each, v, name=name: 1 / each[name][v][0], 0)
            show_medians(f"{row}: CPU for one, us", rounds, lambda each, v, name=name: 1e6 * each[name][v][1], 0)
            if name != "memory":
                show_medians(
                    f"{row}: x memory", rounds, lambda each, v, name=name: each["memory"][v][0] / each[name][v][0]
                )


def backlogs(versions, postgres):
    def once(version, callbacks, events):
        versions.run(version, outbox.pile_up, url := postgres.create_database(), callbacks, events)
        delivered, seconds, peak = versions.afresh(version, outbox.clear, url)
        assert delivered == callbacks * events
        return seconds, peak

    small, large = ([once(version, *size) for version in (0, 1)] for size in BACKLOGS)
    for (callbacks, events), (released, ours) in zip(BACKLOGS, (small, large), strict=True):
        show(f"a backlog of {callbacks * events} on PostgreSQL: seconds", released[0], ours[0])
        show(f"a backlog of {callbacks * events} on PostgreSQL: peak MiB", released[1], ours[1])
    show("ten times the backlog: x the time", *(large[version][0] / small[version][0] for version in (0, 1)))


def beside_others(versions):
    rounds = [[quantiles(each, n=100) for each in versions.both(isolation.healthy_latencies, 200)] for _ in range(3)]
    for name, place in (("p50", 49), ("p99", 98)):
        row = f"a healthy host beside four that hang: {name}, ms"
        show_medians(row, rounds, lambda each, version, place=place: 1000 * each[version][place])
    fast, slow = zip(*versions.both(isolation.task_seconds, contenders.guard, 30), strict=True)
    show("a six-event task, fast receiver: ms", *(1000 * each for each in fast))
    show("a six-event task, receiver that takes 1 s: ms", *(1000 * each for each in slow))


def growth(versions):
    released, ours = (versions.afresh(version, scale.measure, 5000, 5000, 1) for version in (0, 1))
    show("5,000 ends at once: seconds", released[0], ours[0])
    show("5,000 ends at once: peak MiB", released[2], ours[2])


def under_the_sdk(versions):
    rounds = versions.both(workloads.cpu_in_turns, 3)
    show("a task without a callback: x the CPU", *(median(ours / stock for stock, ours in each) for each in rounds))
    whole = versions.both(workloads.heard, contenders.guard, workloads.Chunks(1000, 0.002, 1000), 1, "100-100", "0.3")
    show("protocol 0.3: MB sent", *(records[0]["bytes"] / 1e6 for *_, records in whole))
    show("protocol 0.3: CPU seconds", *(cpu for _, cpu, _ in whole))


def steady(versions, postgres):
    chunks = workloads.Chunks(STEADY_SECONDS * workloads.EVENTS_A_SECOND, 1 / workloads.EVENTS_A_SECOND, 100)
    for name, new_url in (("memory", lambda: None), ("PostgreSQL", postgres.create_database)):
        guards = enumerate(partial(outbox.guard, new_url(), Limits().concurrency) for _ in VERSIONS)
        runs = [versions.run(v, workloads.heard, guard, chunks, workloads.TASKS, "50-300") for v, guard in guards]
        assert all(each["chunks"] == list(range(chunks.number)) for *_, records in runs for each in records)
        delays = ([delay for each in records for delay in each["delays"]] for *_, records in runs)
        row = f"a steady load for {STEADY_SECONDS} s, {name}"
        show(f"{row}: slowest task, s", *(max(end - start for start, end in spans) for spans, *_ in runs))
        show(f"{row}: p99 delay, s", *(quantiles(each, n=100)[98] for each in delays))
        show(f"{row}: CPU seconds", *(cpu for _, cpu, _ in runs))


def client(policy):
    print(f"\nThe client, beside the released version\n{'':58}{VERSIONS[0]:>10}{VERSIONS[1]:>10}{'ratio':>8}")
    with (
        Versions() as versions,
        running_postgres(outbox.DATABASE, parent=outbox.DISK) as postgres,
        tempfile.TemporaryDirectory(dir=outbox.DISK) as folder,
    ):
        to_hosts(versions)
        by_store(versions, postgres, folder)
        backlogs(versions, postgres)
        beside_others(versions)
        growth(versions)
        under_the_sdk(versions)
        steady(versions, postgres)
