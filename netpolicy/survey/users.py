"""As whom an image runs. The guard sets runAsNonRoot, under which the kubelet starts only a numeric user but 0."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from netpolicy.cluster.workloads import containers_of
from netpolicy.render.layout import Manifest
from netpolicy.survey.shell import Shell


class User(NamedTuple):
    uid: int
    numeric: bool = False
    """Whether the image is known to give it as a number."""


def left_to_the_image(spec: Manifest) -> list[Manifest]:
    """The containers whose user the spec neither sets nor has the kubelet check."""

    def setting(container: Manifest, key: str) -> object:
        return container.get("securityContext", {}).get(key, spec.get("securityContext", {}).get(key))

    return [c for c in containers_of(spec) if setting(c, "runAsUser") is None and not setting(c, "runAsNonRoot")]


def users_in_status(pod: Manifest) -> Iterator[tuple[str, User]]:
    """By image. Only newer container runtimes tell."""
    images = {container["name"]: container["image"] for container in left_to_the_image(pod["spec"])}
    for status in (*pod["status"].get("containerStatuses", ()), *pod["status"].get("initContainerStatuses", ())):
        if status["name"] in images and (linux := status.get("user", {}).get("linux")):
            yield images[status["name"]], User(linux["uid"])


def own_user(shell: Shell) -> User | None:
    """A shell gets the image's user, even where the entry point gives up root. One with no name must be a number."""
    if (uid := uid_of(shell, "self")) is None:
        return None
    return User(uid, numeric=not re.search(rf"^[^:\n]+:[^:\n]*:{uid}:", shell.read("/etc", "passwd"), re.MULTILINE))


def uid_of(shell: Shell, process: str) -> int | None:
    found = re.search(r"^Uid:\s+(\d+)", shell.read(f"/proc/{process}", "status"), re.MULTILINE)
    return int(found[1]) if found else None
