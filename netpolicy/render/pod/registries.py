"""The registries that a guarded pod's images may name. The node pulls them, from outside the pod's firewall.

A registry that is written as a forbidden address is refused, unless the guard has been told that it is one. Admission
resolves no name, so it can say nothing about the others.
"""

import json
import re
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, ip_address
from typing import NamedTuple, Self

from netpolicy.core.category import Category
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import Policy
from netpolicy.render.layout import Manifest
from netpolicy.render.pod.security import Ban, Condition, values_at

_NUMBER, _OCTET = "(0x[0-9a-f]*|[0-9]+)", "(0|[1-9][0-9]{0,2})"
_HOSTS = rf"\[[^/]*\]|{_NUMBER}(\.{_NUMBER})+\.?|metadata\.google\.internal\.?"
# Without a dot or a port, the first part is a user of Docker Hub, or Podman's name for an image that it built.
_BY_ADDRESS = rf"^(({_HOSTS})(:[0-9]*)?|({_NUMBER}|localhost\.?):[0-9]*)/"
_PLAIN_IPV4 = rf"^{_OCTET}(\.{_OCTET}){{3}}(:[0-9]*)?$"
_MOST_SPANS = 500  # that go into CEL. With more, every address counts as forbidden
_CONTAINERS = ("initContainers", "containers", "ephemeralContainers")
_REASON = (
    "pull from no registry at a forbidden address: the node would dial it from outside the firewall. "
    "If it is a registry of yours, list it under the guard's image_registries"
)


def registries_in(spec: Manifest) -> set[str]:
    """Those of a pod spec that are written as an address, each with its port."""
    return set(filter(None, map(registry_of, _images(spec))))


def registry_of(image: str) -> str:
    """Empty unless it is written as an address."""
    return found[0][:-1] if (found := re.match(_BY_ADDRESS, image.lower())) else ""


def can_be_listed(registry: str) -> bool:
    """Not cloud metadata, and no address in disguise."""
    host = re.sub(r":[0-9]*$", "", registry).strip("[]")
    try:
        denial = Policy().denial(ip_address(host))
    except ValueError:
        return host == "localhost"
    return denial not in (Category.METADATA, Category.LINK_LOCAL, Category.EMBEDDED_IPV4)


def checked_registries(registries: Iterable[str]) -> tuple[str, ...]:
    listed = [registries] if isinstance(registries, str) else list(registries)
    found = {text: registry_of(f"{text.strip().removesuffix('/')}/") for text in listed}
    for text, registry in found.items():
        if not registry or "/" in text.strip().removesuffix("/"):
            raise PolicyError(
                f"image_registries: {text!r:.80} is not an address as an image spells it, such as 10.0.0.5:5000. "
                "A registry with a name needs no entry"
            )
        if not can_be_listed(registry):
            raise PolicyError(f"image_registries: {registry} is link-local, cloud metadata or an address in disguise")
    return tuple(sorted(set(found.values())))


def images_in_cel(pod: str) -> str:
    """The images of `object` or `oldObject`."""
    lists = (f"{pod}.spec.?{key}.orValue([]).map(c, c.?image.orValue(''))" for key in _CONTAINERS)
    return " + ".join([*lists, f"{pod}.spec.?volumes.orValue([]).map(v, v.?image.?reference.orValue(''))"])


class Registries(NamedTuple):
    listed: tuple[str, ...]
    forbidden: list[tuple[int, int]]
    """The first and last of each run of IPv4 addresses. An IPv6 address has to be listed."""

    @classmethod
    def of(cls, policy: Policy, listed: Iterable[str], guard_images: Iterable[str]) -> Self:
        """The operator chose where the guard's own image comes from, so that registry is listed too."""
        runs: list[tuple[int, int]] = []
        for span in policy.table.spans[4]:
            first = runs.pop()[0] if runs and runs[-1][1] + 1 == int(span.first) else int(span.first)
            runs.append((first, int(span.last)))
        known = {*listed, *filter(None, map(registry_of, guard_images))}
        return cls(tuple(sorted(known)), runs if len(runs) <= _MOST_SPANS else [(0, 2**32 - 1)])

    def admits(self, registry: str) -> bool:
        if registry in self.listed or not re.match(_PLAIN_IPV4, registry):
            return registry in self.listed
        try:
            number = int(IPv4Address(registry.partition(":")[0]))
        except ValueError:
            return False
        return not any(first <= number <= last for first, last in self.forbidden)

    @property
    def passes(self) -> str:
        """The same in CEL, of `variables.images`."""
        number = "((o[0] * 256 + o[1]) * 256 + o[2]) * 256 + o[3]"
        is_public = (
            f"r.matches({json.dumps(_PLAIN_IPV4)}) && [r.split(':')[0].split('.').map(o, int(o))].all(o, o.max() < 256"
            f" && [{number}].all(n, !{json.dumps(self.forbidden)}.exists(run, run[0] <= n && n <= run[1])))"
        )
        return (
            f"variables.images.map(i, i.lowerAscii().find({json.dumps(_BY_ADDRESS)}).replace('/', ''))"
            f".all(r, r in {json.dumps(['', *self.listed])} || {is_public})"
        )


def registry_ban(registries: Registries | None) -> Ban:
    """Without `registries`, it knows only those that no guard admits, and has no CEL."""
    admits = registries.admits if registries else can_be_listed

    def offences(pod: Manifest) -> Iterator[str]:
        found = dict.fromkeys(_images(pod["spec"]))
        return (f"the image {image}" for image in found if (at := registry_of(image)) and not admits(at))

    return Ban(_REASON, [Condition(registries.passes if registries else "", offences)])


def _images(spec: Manifest) -> Iterator[str]:
    for path in (*(f"{key}[].image" for key in _CONTAINERS), "volumes[].image.reference"):
        yield from map(str, values_at(spec, path))
