"""Tells what a firewall has refused, from the sets in which it keeps count.

In a cluster this file is in the pods' ConfigMap, and runs on a Python that has only the standard library.
"""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator

SECONDS = 2  # between two readings

_KEPT_IN = ("set inet netpolicy refused4", "set inet netpolicy refused6", "counter inet netpolicy overflow")


def new_refusals(told: Counter[str]) -> list[str]:
    """A line for each destination that has had more packets than `told` says, which is brought up to date."""
    lines, now = [], Counter[str]()
    for what, packets, ago in _entries():
        now[what] = packets
        if packets != told[what]:
            count = packets - told[what] if packets > told[what] else packets  # it may have timed out in between
            lines.append(f"{what} count={count} ago={ago}")
    told.clear()
    told.update(now)
    return lines


def _entries() -> Iterator[tuple[str, int, int]]:
    for name in _KEPT_IN:
        listing = subprocess.run(["nft", "--json", f"list {name}"], capture_output=True, check=True).stdout
        found = json.loads(listing)["nftables"][-1]
        if "counter" in found:
            yield "denial=overflow", found["counter"]["packets"], 0
        for element in (each["elem"] for each in found.get("set", {}).get("elem", ())):
            what = "denial=refused to={} protocol={} port={}".format(*element["val"]["concat"])
            yield what, element["counter"]["packets"], found["set"]["timeout"] - element.get("expires", 0)


def main() -> None:
    """The first output shows that the firewall has been read, even if it has refused nothing."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    told = Counter[str]()
    print(*new_refusals(told), "following the firewall", sep="\n", flush=True)
    while True:
        time.sleep(SECONDS)
        for line in new_refusals(told):
            print(line, flush=True)


if __name__ == "__main__":
    main()
