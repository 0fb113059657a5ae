"""Run the benchmarks that are named, as arguments or in BENCH, or all of them."""

import argparse
import os
import sys

from benchmarks.client import client
from benchmarks.gateway import new_connections, open_streams
from benchmarks.host import guarded_command
from benchmarks.isolation import hostile_replies, slow_receiver
from benchmarks.scale import scale
from benchmarks.signatures import signatures
from benchmarks.sizes import deployment_sizes
from benchmarks.stage import staged
from benchmarks.throughput import many_hosts, one_host
from benchmarks.workloads import steady_load
from tests.lab.sealed import is_sealed

BENCHMARKS = {
    each.__name__: each
    for each in (
        client,
        steady_load,
        slow_receiver,
        scale,
        hostile_replies,
        one_host,
        many_hosts,
        signatures,
        new_connections,
        open_streams,
        guarded_command,
        deployment_sizes,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or os.environ.get("BENCH", "").split() or BENCHMARKS
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    if not is_sealed():
        parser.error("the benchmarks open sockets, so they run only in the lab")
    sys.stdout.reconfigure(line_buffering=True)
    with staged() as policy:
        for name in names:
            BENCHMARKS[name](policy)


if __name__ == "__main__":
    main()
