"""How much one replica of a server takes from each pod, and the memory that this needs.

Linux lets a busy socket's buffers grow to megabytes, and charges them to the container. So the gateway fixes their
sizes, which gives each connection a worst case: stalled in both directions, with every buffer full.

Invariant: the memory limit holds one pod at its worst, from both of its addresses, beside a replica's worth of quiet
streams. Memory beyond that goes to the buffers toward the Internet, which set a connection's top speed.
"""

import math
from dataclasses import dataclass

KIB, MIB = 2**10, 2**20

CONNECTIONS_PER_POD = 1000  # the size of the OpenAI and Anthropic clients' pools
CONNECTIONS = 8000
QUERIES_PER_SECOND = 2000  # with two replicas, 2,000 callbacks a second

POD_SIDE_BUFFER = 64 * KIB  # enough for a round trip within a cluster
_LEAST_BUFFER, _USUAL_BUFFER, _LARGEST_BUFFER = 64 * KIB, 128 * KIB, 4 * MIB
_ADDRESSES_OF_A_POD = 2
_PROGRAMS = 80 * MIB  # HAProxy, the address chooser, and verification's prober
_QUIET_STREAM = 16 * KIB
_HAPROXY_BUFFERS = 2 * 16 * KIB
_OVERSHOOT = 2 * 64 * KIB  # Linux lets a buffer that is nearly full take one more segment
_FEWEST_PER_POD = 100


@dataclass(frozen=True)
class Capacity:
    """A pod is counted by its address."""

    connections_per_pod: int = CONNECTIONS_PER_POD
    connections: int = CONNECTIONS
    queries_per_second: int = QUERIES_PER_SECOND
    buffer: int = _USUAL_BUFFER
    """The bytes of each of the two socket buffers toward the Internet."""
    threads: int = 2
    """Left to itself, HAProxy starts one for each of the node's cores, whatever its CPU limit."""

    @property
    def memory(self) -> int:
        """The gateway's, in bytes."""
        stalled = 2 * self.buffer + 2 * POD_SIDE_BUFFER + _OVERSHOOT + _HAPROXY_BUFFERS
        return _PROGRAMS + self.connections * _QUIET_STREAM + _ADDRESSES_OF_A_POD * self.connections_per_pod * stalled

    @property
    def memory_quantity(self) -> str:
        """The same for Kubernetes, rounded up."""
        return f"{math.ceil(self.memory / (64 * MIB)) * 64}Mi"


def fitted(memory: int | None, per_pod: int | None, connections: int | None, queries_per_second: int) -> Capacity:
    """The operator's figures, with the others made to fit. Raises ValueError if theirs do not fit each other."""
    total = connections or CONNECTIONS
    if memory is not None and connections is None and per_pod is None:
        total = min(total, max(memory // (4 * _QUIET_STREAM), 4 * _FEWEST_PER_POD))
    share = per_pod or min(CONNECTIONS_PER_POD, total // 4)
    if share >= total:
        raise ValueError(f"connections_per_pod ({share}) leaves no room for other pods; raise connections ({total})")
    if memory is None:
        return Capacity(share, total, queries_per_second)

    least = Capacity(share, total, queries_per_second, _LEAST_BUFFER)
    if least.memory <= memory:
        spare = (memory - least.memory) // (_ADDRESSES_OF_A_POD * share * 2) // KIB * KIB
        return Capacity(share, total, queries_per_second, min(_LEAST_BUFFER + spare, _LARGEST_BUFFER))
    without_the_pod = Capacity(0, total).memory
    affordable = share * (memory - without_the_pod) // (least.memory - without_the_pod)
    if per_pod or (connections and affordable < _FEWEST_PER_POD):
        raise ValueError(
            f"with connections_per_pod at {share} and connections at {total}, the gateway needs "
            f"{least.memory_quantity} of memory; raise resources.limits.memory, or lower those"
        )
    return Capacity(max(affordable, _FEWEST_PER_POD), total, queries_per_second, _LEAST_BUFFER)
