"""The command notices the guard in nothing but what it can reach."""

import hashlib
import os
import pty
import signal
import socket
import subprocess
from dataclasses import replace

import pytest

from tests.lab.cache import run
from tests.lab.host import NAME, ROOT, SHARED, process_of, processes_of_the_guard
from tests.lab.network import within
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS

WAITING = ("sh", "-c", "echo started; exec sleep 600")
ECHO = """if True:
    import socket, sys
    server = socket.create_server((sys.argv[1], 8000), family=socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
    print("started", flush=True)
    while True:
        connection, (client, *_) = server.accept()
        with connection:
            connection.sendall(client.encode() + b" " + connection.makefile("rb").read())"""


def echoed(namespace, address, port, data=b""):
    with within(namespace, socket.create_connection, (address, port), 30) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        client, _, echo = connection.makefile("rb").read().partition(b" ")
        assert hashlib.sha256(echo).digest() == hashlib.sha256(data).digest()
        return client.decode()


def test_it_keeps_its_user_folder_environment_streams_and_signal_masks(anyone):
    about = "id -u; id -g; pwd; umask; ulimit -n; ls /proc/self/fd; grep ^Sig[BI] /proc/self/status; env | sort; cat"
    command, options = ("sh", "-c", f"{about}; echo oops >&2; exit 42"), {"input": "text", "env": {"ODD": "a=\nb"}}
    plain, guarded = anyone.run(*command, **options), anyone.guarded(*command, **options)
    assert guarded.stdout.replace("NETPOLICY_FILE=/run/netpolicy/policy.json\n", "") == plain.stdout != ""
    assert (guarded.returncode, guarded.stderr) == (42, "oops\n")


def test_root_still_reads_everybodys_files_and_changes_user(host):
    (private := SHARED / "private").write_text("theirs\n")
    private.chmod(0o600)
    os.chown(private, 4321, 4321)
    script = f"cat {private}; setpriv --reuid=4321 --regid=4321 --clear-groups id -u"
    assert replace(host, user=ROOT).guarded("sh", "-c", script).stdout == "theirs\n4321\n"


def test_its_own_options_are_not_ours(host):
    assert host.guarded("echo", "--publish", "--help").stdout == "--publish --help\n"


@pytest.mark.parametrize(("command", "code"), [("no-such-program", 127), ("/etc/hosts", 126)])
def test_a_command_that_cannot_run(host, command, code):
    done = host.guarded(command)
    assert (done.returncode, done.stderr.startswith(f"netpolicy: {command}: ")) == (code, True)


def test_it_keeps_its_terminal_and_has_a_network_after_ctrl_c(host):
    keyboard, terminal = pty.openpty()
    goodbye = "curl -s -w '%{http_code}' https://api.model.example/; exit 3"
    script = f'trap "{goodbye}" INT; test -t 0 && echo on a terminal; sleep 600'
    command = ("setsid", "--ctty", "python", "-m", "netpolicy", "run", "sh", "-c", script)
    with host.start(*command, stdin=terminal) as process:
        assert process.stdout.readline() == "on a terminal\n"
        eventually(lambda: process_of("sleep"))
        os.write(keyboard, b"\x03")
        assert (process.communicate(timeout=30), process.returncode) == (("204", ""), 3)


def test_it_has_a_network_after_a_service_manager_has_told_every_process_to_stop(host):
    script = "trap '' TERM; echo started; read _; curl -s --retry 5 --retry-all-errors -w %{http_code} $0"
    with host.start_guarded("sh", "-c", script, "https://api.model.example/", stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        for each in processes_of_the_guard():
            os.kill(each, signal.SIGTERM)
        assert process.communicate("\n", timeout=60)[0].endswith("204")


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_it_and_nothing_is_left_or_changed(anyone, sent):
    def state():
        listings = ("ip address", "ip route show table all", "ip rule", "nft list ruleset", "ss -Hltu", "findmnt")
        return [within(NAME, run, *each.split()) for each in listings]

    eventually(lambda: "tentative" not in state()[0])
    before = state()
    with anyone.start_guarded("--publish=8000", "sh", "-c", "setsid sleep 600 & echo started; exec sleep 600") as it:
        it.stdout.readline()
        assert state()[:4] == before[:4]
        it.send_signal(sent)
        assert it.wait() == -sent
    eventually(lambda: not processes_of_the_guard(), 10)
    assert state() == before


def test_what_it_sent_last_still_arrives(host, policy):
    collector = {"host": "collector.internal", "address": DECOYS["private"], "port": 4317, "reason": "Traces"}
    send = "import socket; socket.create_connection(('collector.internal', 4317)).sendall(bytes(20_000_000))"
    with (
        socket.create_server((DECOYS["private"], 4317)) as server,
        host.start_guarded(policy(exceptions=[collector]), "python", "-c", send),
        server.accept()[0] as connection,
    ):
        assert len(connection.makefile("rb").read()) == 20_000_000


def test_a_published_port_is_on_localhost_unless_told(host):
    with host.serving("--publish=8000", "--publish=0.0.0.0:8001:8000", "python", "-c", ECHO, "127.0.0.1"):
        echoed(NAME, "127.0.0.1", 8000, os.urandom(30_000_000))
        with pytest.raises(ConnectionRefusedError):
            echoed(None, host.addresses[0], 8000)
        assert echoed(None, host.addresses[0], 8001) == host.addresses[0].removesuffix("2") + "1"


def test_root_publishes_a_low_port_over_ipv6(host):
    with replace(host, user=ROOT).serving("--publish=[::]:80:8000", "python", "-c", ECHO, "::"):
        assert echoed(None, host.addresses[1], 80) == host.addresses[1].removesuffix("2") + "1"


def test_a_port_can_be_published_again_at_once(host):
    for _ in range(2):
        with host.start_guarded("--publish=8000", "true") as process:
            assert process.wait() == 0


def test_names_still_resolve_after_the_host_has_replaced_resolv_conf(host):
    """In a copy of /etc, since the lab's is the machine's."""
    script = "echo started; read _; sleep 1.5; curl -s -w %{http_code} https://api.model.example/"

    def start():
        run("cp", "--archive", "/etc", SHARED / "etc")
        inside = f'mount --bind {SHARED}/etc /etc; exec python -m netpolicy run sh -c "$0"'
        return replace(host, user=ROOT).start("unshare", "--mount", "sh", "-c", inside, script, stdin=subprocess.PIPE)

    with start() as process:
        process.stdout.readline()
        (SHARED / "etc/new").write_text("nameserver 192.168.1.1\n")
        (SHARED / "etc/new").replace(SHARED / "etc/resolv.conf")
        assert process.communicate("\n")[0] == "204"
