"""A shell in a running pod, which reads files on request. It ends with its connection."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from websocket import WebSocketException

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.cluster.pod_state import container_state
from netpolicy.render.layout import Manifest
from netpolicy.render.pod.containers import unprivileged_in

_PATIENCE = 60  # seconds, for an image to be pulled or a request to be answered
_DONE = "end of the answer"
_SCRIPT = f"""command -v cat >/dev/null || exit
while read -r folder files && [ -n "$files" ]; do
  for file in $files; do echo; echo "$file"; cat "$folder/$file" 2>/dev/null; done
  echo; echo {_DONE}
done"""


class NoAnswer(ClusterError):
    """The container has no `sh` or no `cat`, or it has ended."""


class Shell:
    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def read(self, folder: str, *files: str) -> str:
        """Each file after a line with its name. One that is missing is empty."""
        answer, deadline = "", time.monotonic() + _PATIENCE
        with suppress(OSError, WebSocketException):
            self._channel.write_stdin(f"{folder} {' '.join(files)}\n")
            while self._channel.is_open() and time.monotonic() < deadline:
                self._channel.update(timeout=1)
                answer += str(self._channel.read_all())
                if answer.endswith(f"\n{_DONE}\n"):
                    return answer
        raise NoAnswer("it stopped answering")

    def close(self) -> None:
        with suppress(OSError, WebSocketException):
            self._channel.write_stdin("\n")
        with suppress(OSError, WebSocketException):
            self._channel.close()


def shell_in(cluster: Cluster, pod: Manifest, container: str) -> closing[Shell]:
    """The container's own."""
    where = pod["metadata"]["namespace"], pod["metadata"]["name"], container
    return closing(Shell(cluster.stream("exec", *where, command=["sh", "-c", _SCRIPT], stdin=True)))


@contextmanager
def shell_beside(cluster: Cluster, pod: Manifest, image: str, seconds: int, target: str | None) -> Iterator[Shell]:
    """That of an ephemeral container, which sees the processes of the container `target`."""
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    container = f"netpolicy-survey-{secrets.token_hex(3)}"
    added = {
        "name": container,
        "image": image,
        "command": ["timeout", str(seconds + 2 * _PATIENCE), "sh", "-c", _SCRIPT],
        "securityContext": unprivileged_in(pod["spec"]),
        "stdin": True,
        "stdinOnce": True,
        **({"targetContainerName": target} if target else {}),
    }
    cluster.change(pod, {"spec": {"ephemeralContainers": [added]}}, "ephemeralcontainers")

    def started() -> bool:
        if not (now := cluster.get("Pod", name, namespace)):
            raise ClusterError("it is gone")
        state = container_state(now, container)
        reason = (state.get("waiting") or state.get("terminated") or {}).get("reason")
        if reason not in (None, "ContainerCreating", "PodInitializing"):
            raise ClusterError(f"a container from {image} does not run in it: {reason}")
        return "running" in state

    wait_for(f"a container from {image}", started, _PATIENCE)
    with closing(Shell(cluster.stream("attach", namespace, name, container, stdin=True))) as shell:
        yield shell
