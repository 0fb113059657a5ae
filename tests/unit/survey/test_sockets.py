"""Reading /proc/net. The rows are as Linux prints them."""

import pytest

from netpolicy.survey.sockets import Sockets

HEADER = "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode"
POD, REDIS, LOOPBACK, ANY = "0900F40A", "0700600A", "0100007F", "00000000"
MAPPED, ANY6 = "0000000000000000FFFF0000", "0" * 32
ESTABLISHED, SYN_SENT, TIME_WAIT, UNCONNECTED, LISTEN = "01", "02", "06", "07", "0A"


def row(near, near_port, far, far_port, state):
    return f"   0: {near}:{near_port:04X} {far}:{far_port:04X} {state} 00000000:00000000 00:00000000 00000000 0 0 1 1"


def flows(*samples, declared=()):
    sockets = Sockets(declared)
    for tables in samples:
        sockets.add("\n".join(line for name, rows in tables.items() for line in ("", name, HEADER, *rows)))
    return sorted(map(str, sockets.flows))


@pytest.mark.parametrize("state", [ESTABLISHED, SYN_SENT, TIME_WAIT])
def test_an_outbound_connection_counts_in_any_state(state):
    assert flows({"tcp": [row(POD, 40000, REDIS, 6379, state)]}) == ["TCP 10.96.0.7:6379"]


def test_ipv6_is_read_and_a_mapped_address_is_ipv4():
    six = "000000FD000000000000000007000000"
    rows = [row(six, 40000, six[:-8] + "08000000", 80, ESTABLISHED), row(MAPPED + POD, 40001, MAPPED + REDIS, 81, "01")]
    assert flows({"tcp6": rows}) == ["TCP 10.96.0.7:81", "TCP [fd00::8]:80"]


@pytest.mark.parametrize(("table", "listener"), [("tcp", ANY), ("tcp", POD), ("tcp6", ANY6)])
def test_an_inbound_connection_is_left_out(table, listener):
    inbound = {"tcp": [row(POD, 50051, REDIS, 40000, ESTABLISHED)]}
    listening = {table: [*inbound.get(table, ()), row(listener, 50051, "0" * len(listener), 0, LISTEN)]}
    assert flows(inbound) == ["TCP 10.96.0.7:40000"]
    assert flows(inbound | listening) == flows(listening, inbound) == flows(inbound, declared=[("TCP", 50051)]) == []


def test_so_is_one_whose_listener_has_closed():
    assert flows({"tcp": [row(POD, 8080, REDIS, 40000, TIME_WAIT)]}) == []


@pytest.mark.parametrize("ends", [(40000, 9090), (9090, 40000)], ids=["client", "server"])
def test_either_end_shows_a_connection_to_a_sidecar(ends):
    rows = [row(ANY, 9090, ANY, 0, LISTEN), row(LOOPBACK, ends[0], LOOPBACK, ends[1], TIME_WAIT)]
    assert flows({"tcp": rows}) == ["TCP 127.0.0.1:9090"]


def test_udp_counts_when_it_is_connected():
    rows = [row(ANY, 5000, ANY, 0, UNCONNECTED), row(POD, 40000, REDIS, 8125, ESTABLISHED)]
    assert flows({"tcp": [], "udp": rows}) == ["UDP 10.96.0.7:8125"]


def test_what_is_no_row_is_passed_over():
    assert flows({"tcp": ["cat: \x1b[2J", "   0: 0900F40A:9C", ""]}) == []
