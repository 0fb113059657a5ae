"""Run a command in the sealed lab: python -m tests.lab [--bare | --host-only | --cluster-only] COMMAND..."""

import argparse
import os
import signal
import subprocess
import sys

from tests.lab import cgroups


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("--bare", action="store_true", help="install and build nothing first")
    parser.add_argument("--host-only", action="store_true", help="install only what `netpolicy run` needs")
    parser.add_argument("--cluster-only", action="store_true", help="install and build only what a cluster needs")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("lab: making namespaces and a Kubernetes node needs root")
    if not arguments.bare:
        from tests.lab import prepare

        if arguments.host_only:
            prepare.prepare_host()
        elif arguments.cluster_only:
            prepare.prepare_cluster()
        else:
            prepare.prepare_everything()

    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a background job starts with SIGINT ignored
        signal.signal(stop, signal.default_int_handler)
    namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
    with cgroups.fresh() as join:
        inside = [sys.executable, "-m", "tests.lab.sealed", *arguments.command]
        lab = subprocess.Popen(["unshare", *namespaces, *inside], preexec_fn=join)
        try:
            return lab.wait()
        finally:
            lab.kill()  # takes the lab's first process with it, and the kernel then ends all the others
            lab.wait()


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
