"""`netpolicy run`: the same sender inside and outside it, the time to start, and the memory."""

import asyncio
import json
import multiprocessing
import re
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks import contenders
from benchmarks.servers import DNS, RECEIVER4, RECEIVER6
from benchmarks.throughput import MANY_HOSTS, ONE_HOST, burst
from netpolicy import Policy
from tests.lab.authority import server_context
from tests.lab.host import processes_of_the_guard, running_host
from tests.lab.nameserver import Nameserver

ROUNDS = 7
_WORKLOADS = {"one host": ONE_HOST, "16 hosts": MANY_HOSTS}


class _Upstream(Nameserver):
    """Every name is the receiver's, for a minute."""

    def answer(self, query):
        self.records[query.question[0].name.to_text(omit_final_dot=True).lower()] = [RECEIVER4, RECEIVER6]
        response = super().answer(query)
        for records in response.answer:
            records.ttl = 60
        return response


@contextmanager
def _upstreams():
    async def serve():
        tls = server_context(*{each.tls_name for each in Policy().upstreams})
        async with _Upstream().serving(*(str(each.address) for each in Policy().upstreams), tls=tls):
            await asyncio.Event().wait()

    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _start_and_memory(host):
    """Seconds until the command speaks, and the MiB of all beside it, with shared pages counted once."""
    start = time.perf_counter()
    with host.serving("sh", "-c", "echo started; read _") as command:
        seconds = time.perf_counter() - start
        tables = (
            Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in processes_of_the_guard().keys() - {command.pid}
        )
        memory = sum(int(re.search(r"Pss:\s+(\d+)", table)[1]) for table in tables) / 1024
    time.sleep(1)
    return seconds, memory


def _rates(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def guarded_command(_):
    sender = ("python", "-m", "benchmarks.host")
    with _upstreams(), running_host(DNS) as host:
        starts = [_start_and_memory(host) for _ in range(ROUNDS)]
        rounds = [[_rates(way(*sender)) for way in (host.run, host.guarded)] for _ in range(ROUNDS)]
    print(f"\nPushGuard's deliveries a second\n{'':32}{'outside':>9}{'under run':>11}{'ratio':>7}{'(range)':>14}")
    for name in _WORKLOADS:
        outside, inside = (median(each[place][name] for each in rounds) for place in (0, 1))
        ratios = sorted(guarded[name] / plain[name] for plain, guarded in rounds)
        print(f"{name:32}{outside:9.0f}{inside:11.0f}{median(ratios):7.2f}{ratios[0]:9.2f}-{ratios[-1]:.2f}")
    seconds, memory = map(median, zip(*starts, strict=True))
    print(f"the command starts after {seconds:.1f} s, and the guard takes {memory:.0f} MiB")


if __name__ == "__main__":
    print(json.dumps({name: 1 / asyncio.run(burst(contenders.guard, urls))[0] for name, urls in _WORKLOADS.items()}))
