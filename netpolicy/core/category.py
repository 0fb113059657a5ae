"""Why a destination is denied."""

from enum import StrEnum


class Category(StrEnum):
    """The values appear in logs, metrics and rendered rules, and never change."""

    # The address
    UNSPECIFIED = "unspecified"
    LOOPBACK = "loopback"
    PRIVATE = "private"
    SHARED = "shared"
    LINK_LOCAL = "link_local"
    METADATA = "metadata"
    DOCUMENTATION = "documentation"
    BENCHMARKING = "benchmarking"
    MULTICAST = "multicast"
    RESERVED = "reserved"
    EMBEDDED_IPV4 = "embedded_ipv4"
    CLUSTER = "cluster"
    CONTROL_PLANE = "control_plane"
    OPERATOR_DENIED = "operator_denied"

    # The host
    INTERNAL_NAME = "internal_name"
    NOT_PARTNER = "not_partner"

    # The text of the URL
    MALFORMED_URL = "malformed_url"
    URL_TOO_LONG = "url_too_long"
    SCHEME = "scheme"
    PORT = "port"
    CREDENTIALS = "credentials"
    FRAGMENT = "fragment"


# No other layer gets to see the text of a URL.
SEEN_BY_THE_CLIENT_ALONE = frozenset(
    (Category.MALFORMED_URL, Category.URL_TOO_LONG, Category.SCHEME, Category.CREDENTIALS, Category.FRAGMENT)
)
