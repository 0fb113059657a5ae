"""What the text renderers share."""

import hashlib
from collections.abc import Iterable
from importlib import resources

from netpolicy.core.ranges import Address, Network

HEADER = "# Rendered by a2a-callback-guard. Change the policy, not this file.\n"


def block(lines: Iterable[str], indent: int = 0) -> str:
    """Lines of a config. An empty one stays as a gap."""
    return "\n".join(f"{' ' * indent}{line}" if line else "" for line in lines)


def document(lines: Iterable[str]) -> str:
    """A whole file."""
    return HEADER + "".join(f"{line}\n" for line in lines)


def checksum(text: str) -> str:
    """As sha256sum gives it."""
    return hashlib.sha256(text.encode()).hexdigest()


def program(name: str) -> str:
    """The text of one that runs inside a pod."""
    return resources.files("netpolicy.programs").joinpath(name).read_text()


def printable(line: str) -> str:
    """With escapes, so that no control character from the cluster reaches the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def port_range(ports: range, separator: str = "-") -> str:
    return f"{ports[0]}{separator}{ports[-1]}"


def address_text(address: Address) -> str:
    """The same under every Python. From 3.13, `str` writes the end of an IPv4-mapped address with dots."""
    if int(address) >> 32 == 0xFFFF:
        return f"::ffff:{int(address) >> 16 & 0xFFFF:x}:{int(address) & 0xFFFF:x}"
    return str(address)


def network_text(network: Network) -> str:
    return f"{address_text(network.network_address)}/{network.prefixlen}"


def socket_text(address: Address, port: int) -> str:
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"
