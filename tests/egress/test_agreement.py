"""All five layers deny the same addresses. Each one's ranges are read back from where it runs."""

import json
import re
from ipaddress import ip_address, ip_network

import pytest

from tests.lab import pods
from tests.lab.node import POD_RANGES, get

NOT_LISTED = (POD_RANGES[1], "64:ff9b::161.26.0.0/112")
EVERYTHING = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}


def interval(text):
    network = ip_network(text)
    return network.version, int(network[0]), int(network[-1])


def union(intervals):
    merged = []
    for family, first, last in sorted(intervals):
        if merged and merged[-1][0] == family and first <= merged[-1][2] + 1:
            merged[-1] = family, merged[-1][1], max(last, merged[-1][2])
        else:
            merged.append((family, first, last))
    return merged


def complement(intervals):
    for family, whole in EVERYTHING.items():
        start = 0
        for _, first, last in [*union(i for i in intervals if i[0] == family), (family, whole.num_addresses, 0)]:
            if first > start:
                yield family, start, first - 1
            start = last + 1


def kernel(pod):
    for family in EVERYTHING:
        listing = json.loads(pod.nft("--json", "list", "set", "inet", "netpolicy", f"forbidden{family}"))
        for element in listing["nftables"][1]["set"]["elem"]:
            match element:
                case {"prefix": {"addr": address, "len": length}}:
                    yield interval(f"{address}/{length}")
                case {"range": ends}:
                    yield family, *(int(ip_address(end)) for end in ends)
                case address:
                    yield interval(address)


def network_policy():
    rules = get("networkpolicy", "-n", "agents-guard", "gateway")["spec"]["egress"]
    blocks = [peer["ipBlock"] for rule in rules for peer in rule["to"] if "ipBlock" in peer]
    outside = complement([interval(block["cidr"]) for block in blocks])
    return [*outside, *(interval(hole) for block in blocks for hole in block["except"])]


def mounted(role, pattern, *names):
    host = pods.ready_pods("agents-guard", component=role)[0].host
    text = "".join(host.file(f"/etc/netpolicy/{name}").content_string for name in names)
    return map(interval, re.findall(pattern, text, re.MULTILINE))


READERS = {
    # Behind the gateway these refuse every public address, and so need not list deny_cidrs and the nodes.
    "the executor's kernel rules": lambda pod: [*kernel(pod), *map(interval, ("161.26.0.0/16", *NOT_LISTED))],
    "the gateway's kernel rules": lambda _: kernel(pods.ready_pods("agents-guard", component="gateway")[0]),
    "the API server": lambda _: network_policy(),
    "the resolver": lambda _: mounted("resolver", r"response-ip: (\S+) redirect", "forbidden.conf"),
    "the gateway": lambda _: mounted("gateway", r"^([^#\s]+) ", "forbidden4.map", "forbidden6.map"),
}


@pytest.mark.parametrize("layer", READERS)
def test_a_layer_agrees_with_the_client_on_every_address(executor, layer):
    ask = "import netpolicy; print(*sum(netpolicy.Policy.from_environment().table.networks.values(), ()))"
    client = union(map(interval, executor.host.check_output("python3 -c %s", ask).split()))
    assert interval("161.26.0.0/16") in client
    assert union(READERS[layer](executor)) == client
