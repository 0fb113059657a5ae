"""The verdict on a callback URL, and on the addresses that its host resolves to.

Invariants: a URL is parsed once, here, and what gets dialled is the result, never the text. Any text gives a
result or CallbackRejected. No error and no repr holds any part of the URL.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import quote

from netpolicy.core.category import Category
from netpolicy.core.names import canonical_name
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address

MAX_URL_LENGTH = 8192

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?P<authority>[^/?#]*)(?P<target>[^#]*)(?P<fragment>#.*)?")
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]*))?")
_AMBIGUOUS = re.compile(r"[\s\\\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # parsers drop, split on or rewrite these
_NO_URI_HOLDS = re.compile(r"[^A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]+|%(?![0-9A-Fa-f]{2})")  # RFC 3986, section 2


class CallbackRejected(ValueError):
    """The caller's callback is refused. The message is safe to log and to send back."""

    def __init__(self, category: StrEnum, reason: str) -> None:
        super().__init__(category, reason)
        self.category = category
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} ({self.category})"


@dataclass(frozen=True, slots=True, repr=False)
class CallbackUrl:
    """An https URL on port 443 whose text passed the policy."""

    host: str
    """A canonical hostname, or an address without brackets."""
    address: Address | None
    """The address, if the host is one."""
    target: str
    """Path and query as written, but that what no URI may hold is percent-encoded."""

    @property
    def authority(self) -> str:
        """The value of the Host header."""
        return f"[{self.host}]" if ":" in self.host else self.host


def check_url(text: str, policy: Policy) -> CallbackUrl:
    """Judge a URL by its text alone, with no DNS."""
    url = parse_url(text)
    if url.address is not None:
        check_answer(url, [url.address], policy)
    elif "." not in url.host or policy.is_internal(url.host):
        raise CallbackRejected(Category.INTERNAL_NAME, "the host must be a public DNS name")
    elif not policy.partner_set.admits_name(url.host):
        raise CallbackRejected(Category.NOT_PARTNER, "the host is not among this agent's partners")
    return url


def check_answer(url: CallbackUrl, addresses: Sequence[Address], policy: Policy) -> tuple[Address, ...]:
    """Those of a host's addresses that may be dialled. One that is not public refuses them all."""
    for address in addresses:
        if category := policy.denial(address):
            raise CallbackRejected(category, "every address of the host must be public")
    name = None if url.address else url.host
    if allowed := tuple(address for address in addresses if policy.partner_set.admits(name, address)):
        return allowed
    raise CallbackRejected(Category.NOT_PARTNER, "the host's addresses are not among this agent's partners")


def fails_the_trial(url: CallbackUrl, addresses: Sequence[Address], policy: Policy) -> bool:
    """Whether a partner list that is on trial would deny it."""
    name = None if url.address else url.host
    return not policy.enforce_partners and not any(policy.listed.admits(name, address) for address in addresses)


@lru_cache(maxsize=256)
def parse_url(text: str) -> CallbackUrl:
    """The one reading of a URL, whatever the policy."""
    if len(text) > MAX_URL_LENGTH:
        raise CallbackRejected(Category.URL_TOO_LONG, f"the URL must not exceed {MAX_URL_LENGTH} characters")
    if _AMBIGUOUS.search(text):
        raise CallbackRejected(Category.MALFORMED_URL, "percent-encode spaces, backslashes and control characters")
    if not (url := _URL.fullmatch(text)):
        raise CallbackRejected(Category.MALFORMED_URL, "the URL must start with https://")
    if url["scheme"].lower() != "https":
        raise CallbackRejected(Category.SCHEME, "the URL must use https")
    if "@" in url["authority"]:
        raise CallbackRejected(Category.CREDENTIALS, "credentials belong in the token or authentication, not the URL")
    if url["fragment"] is not None:
        raise CallbackRejected(Category.FRAGMENT, "the URL must have no fragment")
    if not (authority := _AUTHORITY.fullmatch(url["authority"])):
        raise CallbackRejected(Category.MALFORMED_URL, "the URL's host or port is malformed")
    if authority["port"] not in (None, "", "443"):
        raise CallbackRejected(Category.PORT, "the URL must use port 443")

    target = _NO_URI_HOLDS.sub(lambda found: quote(found[0]), "/" + url["target"].removeprefix("/"))
    if name := canonical_name(authority["host"] or ""):
        return CallbackUrl(name, None, target)
    if address := _literal(authority):
        return CallbackUrl(str(address), address, target)
    raise CallbackRejected(Category.MALFORMED_URL, "the host is neither a DNS name nor a plainly written address")


def _literal(authority: re.Match[str]) -> Address | None:
    try:
        return IPv6Address(authority["ipv6"]) if authority["ipv6"] else IPv4Address(authority["host"])
    except ValueError:
        return None
