"""Which CNI the lab's node runs. The variable CNI names it."""

import os
import sys

from tests.lab import cilium
from tests.lab.node import Node

_NODES = {"kube-router": Node, "cilium": cilium.CiliumNode}


def chosen():
    name = os.environ.get("CNI") or "kube-router"
    return _NODES.get(name.lower()) or sys.exit(f"lab: CNI is {name!r}, and must be {' or '.join(_NODES)}")


def is_cilium():
    return chosen() is cilium.CiliumNode


def install():
    if is_cilium():
        cilium.install()
