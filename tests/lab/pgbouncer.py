"""A real PgBouncer in transaction mode, in front of the lab's PostgreSQL."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab import tools
from tests.lab.postgres import PASSWORD
from tests.lab.waiting import eventually

PORT = 6432


def install():
    return tools.debian("pgbouncer") / "usr/sbin/pgbouncer"


def pooled(postgres, url):
    """The URL of the same database through PgBouncer."""
    return url.replace(f":{postgres.port}/", f":{PORT}/")


@contextmanager
def running_pgbouncer(postgres):
    """At the server's address. Its few connections take turns, so a client's next transaction lands on another."""
    with tempfile.TemporaryDirectory() as name, (log := Path(name, "log")).open("w") as output:
        folder = Path(name)
        folder.chmod(0o755)  # PgBouncer gives up root
        (folder / "users").write_text(f'"agent" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text(f"""[databases]
* = host={postgres.address} port={postgres.port}
[pgbouncer]
listen_addr = {postgres.address}
listen_port = {PORT}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
""")
        server = subprocess.Popen([install(), "--user=nobody", folder / "pgbouncer.ini"], stdout=output, stderr=output)

        def listening():
            assert server.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex((postgres.address, PORT)) == 0

        try:
            eventually(listening, pause=0.05)
            yield
        finally:
            server.kill()
            server.wait()
