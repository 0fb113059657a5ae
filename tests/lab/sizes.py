"""Policies and clusters of real sizes, made up from a seed."""

import random
from ipaddress import IPv4Network, IPv6Network
from string import ascii_lowercase


def ranges(count, first_octet, prefix=28, seed=0):
    """Scattered IPv4 ranges in two /8s, no two of which touch."""
    step = 2 ** (33 - prefix)
    places = random.Random(seed).sample(range(2**25 // step), count)
    return [str(IPv4Network((first_octet * 2**24 + place * step, prefix))) for place in places]


def published_list(count):
    """As a provider's: four IPv4 ranges for each IPv6 one."""
    places = random.Random(1).sample(range(2**19), count // 5)
    return ranges(count - len(places), 52, 24) + [str(IPv6Network((0x2A05 << 112 | p << 85, 44))) for p in places]


def partners(count):
    """Each with a name and a range of its own."""
    pick = random.Random(2).choices
    return [
        {"host": f"hooks.{''.join(pick(ascii_lowercase, k=10))}.example", "cidrs": [cidr]} for cidr in ranges(count, 44)
    ]


def node_addresses(count):
    return [cidr.removesuffix("/32") for cidr in ranges(count, 18, 32)]
