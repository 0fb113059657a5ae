"""A real PostgreSQL server, which asks for a password and speaks TLS."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab import authority, tools
from tests.lab.cache import run
from tests.lab.network import own
from tests.lab.sealed import SCRATCH
from tests.lab.waiting import eventually

NOBODY = 65534
PASSWORD = "database-passw0rd"


def install():
    return tools.conda("postgres", "postgresql==18.6")


def _as_nobody(program, *arguments):
    """The server refuses root, and looks for its files where they were installed, in a home that only root can enter.

    So it gets mounts of its own, in which that home is empty but for the installation.
    """
    script = f"""home=$1 prefix=$2; shift 2
        mount --bind "$prefix" programs
        mount -t tmpfs -o mode=755 none "$home"
        (umask 022; mkdir -p "$prefix")
        mount --bind programs "$prefix"
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"
    """
    return [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        script,
        "-",
        Path.home(),
        install(),
        install() / "bin" / program,
        *arguments,
    ]


class Postgres:
    def __init__(self, folder, address, port):
        self.address, self.port = address, port
        self.folder, self.bin, self.log = folder, install() / "bin", folder / "log"

    def url(self, database, host=None):
        return f"postgresql://agent:{PASSWORD}@{host or self.address}:{self.port}/{database}"

    def create_database(self):
        """Gives the URL of an empty database, owned by a role that is no superuser."""
        name = f"test_{secrets.token_hex(4)}"
        self.psql(f"CREATE DATABASE {name} OWNER agent")
        return self.url(name)

    def psql(self, statement, database="postgres"):
        options = ("-h", self.folder, "-p", self.port, "-U", "postgres", "-XAtq", "-v", "ON_ERROR_STOP=1")
        return run(self.bin / "psql", *options, database, input=statement).strip()

    def start(self):
        settings = {
            "listen_addresses": self.address,
            "port": self.port,
            "unix_socket_directories": self.folder,
            "shared_buffers": "16MB",
            "ssl": "on",
            "ssl_cert_file": self.folder / "server.pem",
            "ssl_key_file": self.folder / "server.pem",
        }
        command = _as_nobody("postgres", "-D", "data", *(f"--{name}={value}" for name, value in settings.items()))
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        eventually(self._is_ready, 60, pause=0.05)

    def stop(self, *, crash=False):
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()

    @contextmanager
    def stopped(self, *, crash=False):
        self.stop(crash=crash)
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """The kernel still accepts connections and data, but nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        everyone = [self.process.pid, *map(int, run("pgrep", "--parent", self.process.pid).split())]
        try:
            for pid in everyone:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in reversed(everyone):
                os.kill(pid, signal.SIGCONT)

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        return subprocess.run([self.bin / "pg_isready", "-q", "-h", self.folder, "-p", str(self.port)]).returncode == 0


@contextmanager
def running_postgres(address, port=5432, names=(), parent=SCRATCH):
    """In the lab's first namespace. Its certificate holds the address and `names`."""
    own(address)
    folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=parent))
    authority.issue(address, *names).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "server.pem").chmod(0o600)
    for path in (folder, folder / "server.pem"):
        os.chown(path, NOBODY, NOBODY)
    (folder / "programs").mkdir()
    server = Postgres(folder, address, port)
    options = ("-U", "postgres", "--auth-local=trust", "--auth-host=reject", "--no-locale", "-E", "UTF8", "--no-sync")
    # The default kind of shared memory would leave files in the machine's /dev/shm.
    run(*_as_nobody("initdb", *options, "--set=dynamic_shared_memory_type=mmap", "data"), cwd=folder)
    (folder / "data/pg_hba.conf").write_text("local all all trust\nhost all all all scram-sha-256\n")
    server.start()
    try:
        server.psql(f"CREATE ROLE agent LOGIN PASSWORD '{PASSWORD}'")
        yield server
    finally:
        server.stop(crash=True)
        shutil.rmtree(folder)
