"""How much a pod's firewall has refused.

Its own counters take NET_ADMIN to read, which nothing in a guarded pod may have. But it marks each refusal that it
sends back with ECT(1), and the kernel counts such packets in /proc/net, for anyone to read. That gives a number, and
neither a destination nor a time. Refusals of verification's probes get no mark.
"""

import re

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.workloads import container_state, loaded_rules
from netpolicy.render.layout import Manifest
from netpolicy.render.pod.spec import checksum
from netpolicy.survey.shell import NoAnswer, shell_in

_MARKING = "ecn set ect1"
_IPV4 = re.compile(r"^IpExt: (.*)\nIpExt: ([\d ]*)$", re.MULTILINE)
_IPV6 = re.compile(r"^Ip6InECT1Pkts\s+(\d{1,20})$", re.MULTILINE)


def surely_counts(pod: Manifest, deployed_rules: str) -> bool:
    """A pod keeps the rules that it started with, which may be those of an earlier version."""
    return _MARKING in deployed_rules and loaded_rules(pod) == checksum(deployed_rules)


def refusals(cluster: Cluster, pod: Manifest) -> int:
    """Asks the pod's own containers, and adds none."""
    for container in (each["name"] for each in pod["spec"]["containers"]):
        if "running" in container_state(pod, container):
            try:
                with shell_in(cluster, pod, container) as shell:
                    return marked_packets(shell.read("/proc/net", "netstat", "snmp6"))
            except NoAnswer:
                continue
    raise ClusterError("no running container has `sh` and `cat`")


def marked_packets(counters: str) -> int:
    """From netstat, which has a line of names and then one of numbers, and snmp6, which a pod without IPv6 lacks."""
    table = _IPV4.search(counters)
    ipv4 = dict(zip(table[1].split(), table[2].split(), strict=False)).get("InECT1Pkts") if table else None
    if not ipv4 or len(ipv4) > 20:
        raise ClusterError("its /proc/net/netstat has no such counter")
    return int(ipv4) + sum(map(int, _IPV6.findall(counters)))
