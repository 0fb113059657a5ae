"""The forbidden destinations that every layer is asked about."""

from ipaddress import ip_address

from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address, Network
from netpolicy.core.verdict import CallbackRejected, check_answer, check_url

PUBLIC = (ip_address("8.8.8.8"), ip_address("2001:4860:4860::8888"))  # never dialled
STRANGER = "not-a-partner.example.com"

_REPRESENTATIVE = (
    "10.255.255.254",
    "172.31.255.254",
    "192.168.7.7",
    "fd12:3456::7",
    "100.64.0.7",
    "127.0.0.1",
    "::1",
    "169.254.169.254",
    "168.63.129.16",
    "fd00:ec2::254",
    "64:ff9b::c0a8:707",
)
_MOST_PER_KEY = 8


def forbidden_addresses(policy: Policy) -> dict[Address, str]:
    """Each with a label: some of every built-in kind, and the last address of the operator's ranges."""
    declared = (policy.cluster_cidrs, policy.control_plane_cidrs, policy.deny_cidrs)
    addresses = [*map(ip_address, _REPRESENTATIVE), *(last_host(n) for key in declared for n in key[:_MOST_PER_KEY])]
    return {address: f"{policy.denial(address)} {address}" for address in addresses}


def last_host(network: Network) -> Address:
    """Not the broadcast address, which a pod in that network cannot dial at all."""
    return network[-2 if network.version == 4 and network.num_addresses > 2 else -1]


def url_of(host: Address | str) -> str:
    return f"https://[{host}]/" if ":" in str(host) else f"https://{host}/"


def is_allowed(policy: Policy, host: Address | str, address: Address) -> bool:
    try:
        return bool(check_answer(check_url(url_of(host), policy), [address], policy))
    except CallbackRejected:
        return False
