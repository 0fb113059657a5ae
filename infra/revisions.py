"""An annotation that makes a rollback undo an interrupted update.

Pulumi changes an object, and then records that. If it is stopped in between, its state still has the old object, and
a rollback would see nothing to undo. So each object carries a checksum of its spec and a count of its changes. The
rollback finds the other checksum in the cluster and raises the count, which is a change that Pulumi sees.
"""

import json

from netpolicy.render.layout import NAME, Manifest
from netpolicy.render.text import checksum

REVISION = f"{NAME}/revision"


def revision(spec: object, live: Manifest | None) -> str:
    current: str = live["metadata"].get("annotations", {}).get(REVISION, "") if live else ""
    count, _, live_checksum = current.partition("-")
    wanted = checksum(json.dumps(spec, sort_keys=True))[:12]
    return current if live_checksum == wanted else f"{int(count) + 1 if count.isdecimal() else 1}-{wanted}"


def altered(live: Manifest) -> dict[str, str]:
    """The annotation for an object that is changed past Pulumi, by which the next update changes it back."""
    return {REVISION: revision(None, live)}
