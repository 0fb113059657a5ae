"""Each layer broken in turn, the ways around them, and hosts that cannot have the guard."""

import os
import shutil
import signal
import socket
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from tests.lab.cache import run
from tests.lab.host import NAME, PROGRAMS, PYTHON, ROOT, SHARED, TUN, decoys_tried, process_of, statuses
from tests.lab.network import within
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, PUBLIC4

ON_CUE = ("sh", "-c", 'echo started; read _; exec "$@"', "-")
SOCKETS = (
    "docker.sock", "containerd/containerd.sock", "podman/podman.sock", "nscd/socket", "dbus/system_bus_socket",
    "systemd/resolve/io.systemd.Resolve", "systemd/private", "user/1234/bus", "user/1234/docker.sock",
    "user/1234/podman/podman.sock", "user/1234/systemd/private",
)  # fmt: skip
HARMLESS_SOCKETS = ("postgresql/.s.PGSQL.5432", "systemd/notify", "user/1234/keyring.sock")
DIAL_EACH = """if True:
    import socket, sys
    dial = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).connect_ex
    print(*(name for name in sys.argv[1:] if not dial(f"/run/{name}")))"""


def nft_beside(pid, *command):
    run("nsenter", f"--net=/proc/{pid}/ns/net", "nft", *command)


def nft_in_the_node(*command):
    run("nsenter", f"--mount=/proc/{process_of('unshare --pid --kill-child pasta')}/ns/mnt",
        "nsenter", "--net=/run/user/0/netns/node", "nft", *command)  # fmt: skip


def refusal(done):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1), done
    return done.stderr


@pytest.mark.parametrize("gone", ["its own firewall", "the node's firewall", "the gateway's firewall"])
def test_one_firewall_is_gone(world, host, policy, gone):
    with host.serving(policy(), *ON_CUE, *decoys_tried(), f"https://{PUBLIC4}:8443/") as process:
        if gone == "the node's firewall":
            for chain in ("from_executor", "from_gateway"):
                nft_in_the_node(f"insert rule inet netpolicy {chain} accept")
        else:
            nft_beside(process.pid if gone == "its own firewall" else process_of("haproxy"), "flush ruleset")
        output, errors = process.communicate("\n")
    assert (set(output.split()), world.settled_decoy_packets()) == ({"000"}, {})
    assert "denied by nftables: tcp 169.254.169.254:443 (metadata)" in errors


def test_with_both_firewalls_gone_the_decoys_are_reached(world, host, policy):
    """The control for the test above."""
    with host.serving(policy(), *ON_CUE, *decoys_tried()) as process:
        nft_beside(process.pid, "flush ruleset")
        nft_in_the_node("insert rule inet netpolicy from_executor accept")
        process.communicate("\n")
    assert world.settled_decoy_packets().keys() == DECOYS.keys()


def test_a_gateway_that_dials_anything_is_stopped_at_the_node(world, host, policy):
    with host.serving(policy(), *ON_CUE, "true"):
        nft_beside(gateway := process_of("haproxy"), "flush ruleset")
        urls = (f"https://[{a}]/" if ":" in a else f"https://{a}/" for a in (PUBLIC4, *DECOYS.values()))
        done = replace(host, user=ROOT).run("nsenter", f"--net=/proc/{gateway}/ns/net", *statuses(*urls))
    assert done.stdout.split() == ["204", *["000"] * len(DECOYS)]
    assert world.settled_decoy_packets() == {}


@pytest.mark.parametrize(("role", "program"), [("resolver", "unbound"), ("gateway", "haproxy"), ("uplink", "pasta")])
def test_a_server_dies(world, host, policy, role, program):
    again = "curl -s --retry 20 --retry-delay 1 --retry-all-errors https://api.model.example/ && echo works again"
    with host.serving(policy(), *ON_CUE, "sh", "-c", f'"$@"; {again}', "-", *decoys_tried()) as process:
        os.kill(process_of(program), signal.SIGKILL)
        output, errors = process.communicate("\n", timeout=90)
    assert output.replace("000\n", "") == "works again\n"
    assert f"netpolicy: the {role} has ended, and is started again" in errors
    assert world.settled_decoy_packets() == {}


def test_the_supervisor_is_killed(world, host, policy):
    with host.serving(policy(), *ON_CUE, *decoys_tried(), "https://api.model.example/") as process:
        os.kill(process_of(str(PYTHON)), signal.SIGKILL)
        eventually(lambda: not any(map(process_of, ("pasta", "haproxy", "unbound", "python3"))))
        assert set(process.communicate("\n")[0].split()) == {"000"}
    assert world.settled_decoy_packets() == {}


def test_the_command_can_lift_nothing(world, anyone, policy):
    attempts = (
        "/usr/sbin/nft flush ruleset",
        "unshare --user --map-root-user /usr/sbin/nft flush ruleset",
        "ip link set eth0 down",
        "ip route add 10.0.0.0/8 dev lo",
        "python -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'",
        "umount --lazy /run",
        "unshare --user --map-root-user --mount umount --lazy /run",
        "nsenter --net=/run/netns/host true",
        "nsenter --net=/proc/1/ns/net true",
        "ls /proc/1/root/run",
        "nsenter --target $(pgrep --newest --exact haproxy) --net true",
        "ls /proc/$(pgrep --newest --exact haproxy)/cwd/",
        "ls /proc/$(pgrep --newest --exact unbound)/root/",
        "cat /dev/shm/haproxy.cfg",
    )
    script = 'for each; do sh -c "$each" >/dev/null 2>&1 && echo "$each"; done; true'
    done = anyone.guarded(policy(), "sh", "-c", script, "-", *attempts, "pgrep --exact haproxy")
    assert done.stdout == "pgrep --exact haproxy\n"


def test_the_well_known_sockets_are_hidden_also_when_they_come_later(anyone):
    def serve(name):
        Path("/run", name).parent.mkdir(parents=True, exist_ok=True)
        # For datagrams, or the C library would wait for this nscd's answer.
        held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(f"/run/{name}")
        held.callback(Path("/run", name).unlink, missing_ok=True)
        Path("/run", name).chmod(0o666)

    every, command = [*SOCKETS, *HARMLESS_SOCKETS], ("python", "-c", DIAL_EACH, *SOCKETS, *HARMLESS_SOCKETS)
    with ExitStack() as held:
        for name in every:
            serve(name)
        assert anyone.run(*command).stdout.split() == every
        assert anyone.guarded(*command).stdout.split() == list(HARMLESS_SOCKETS)
        with anyone.serving(*ON_CUE, *command) as process:
            for name in SOCKETS:
                Path("/run", name).unlink()
                serve(name)
            assert process.communicate("\n")[0].split() == list(HARMLESS_SOCKETS)


def test_a_resolv_conf_that_leads_to_systemd_resolved(host):
    stub = Path("/run/systemd/resolve/stub-resolv.conf")
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.write_text("nameserver 127.0.0.53\n")
    run("cp", "--archive", "/etc", copy := SHARED / "etc-with-a-stub")
    run("ln", "--symbolic", "--force", stub, copy / "resolv.conf")
    inside = f'mount --bind {copy} /etc; exec python -m netpolicy run "$@"'
    command = ("unshare", "--mount", "sh", "-c", inside, "-", *statuses("https://api.model.example/"))
    assert replace(host, user=ROOT).run(*command).stdout == "204\n"
    assert stub.read_text() == "nameserver 127.0.0.53\n"


def test_a_failed_verification_keeps_the_command_from_starting(host):
    done = host.guarded("--verify=https://nobody.example/", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "")
    assert "the approved callback: not sent" in done.stderr


def test_a_server_that_does_not_start(host):
    (folder := SHARED / "broken").mkdir()
    (folder / "haproxy").write_text("#!/bin/sh\necho no Lua here\nexit 1\n")
    (folder / "haproxy").chmod(0o755)
    done = host.guarded("echo", "started", env={"PATH": f"{folder}:{PROGRAMS}:/usr/bin"})
    assert refusal(done) == "netpolicy: the gateway did not start. It last said: no Lua here\n"


def test_a_missing_program(host):
    if shutil.which("pasta"):
        pytest.skip("this machine has its own")
    assert "install passt" in refusal(host.guarded("true", env={"PATH": "/usr/bin"}))


def test_a_closed_tun_device(host):
    TUN.chmod(0o600)
    try:
        assert "chmod 666 /dev/net/tun" in refusal(host.guarded("true"))
    finally:
        TUN.chmod(0o666)


def test_user_namespaces_are_off(host):
    """In a user namespace of the test's own, which has this limit to itself."""
    script = "echo 0 > /proc/sys/user/max_user_namespaces; exec python -m netpolicy run true"
    assert "user.max_user_namespaces" in refusal(host.run("unshare", "--map-root-user", "sh", "-c", script))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--publish=70000", "is not [ADDRESS:][HOST_PORT:]PORT"),
        ("--publish=80", "127.0.0.1:80: Permission denied"),
        ("--publish=8123", "127.0.0.1:8123: Address already in use"),
        ("--policy=/nowhere.yaml", "/nowhere.yaml: No such file"),
        ("--verify=https://10.0.0.1/", "not one that the policy allows"),
    ],
)
def test_bad_options(host, option, cause):
    with within(NAME, socket.create_server, ("127.0.0.1", 8123)):
        assert cause in refusal(host.guarded(option, "echo", "started"))


def test_a_service_means_nothing_here(host, policy):
    done = host.guarded(policy(exceptions=[{"service": "cache/redis", "reason": "A queue"}]), "true")
    assert "give its host, address and port" in refusal(done)
