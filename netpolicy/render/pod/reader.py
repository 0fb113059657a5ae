"""The ephemeral container that logs what a pod's firewall has refused. Reading an nftables set takes NET_ADMIN.

Invariant: nobody gains that capability through it. Admission takes it only exactly as it is here, from the image of the
pod's own firewall, and lets nobody exec in it or attach to it.
"""

import json

from netpolicy.render.layout import FIREWALL, FOLDER, NAME, Manifest
from netpolicy.render.pod.containers import MOUNT, with_net_admin
from netpolicy.render.pod.modes import WITH_A_FIREWALL
from netpolicy.render.pod.security import IS_OUR_MOUNT

READER_PREFIX = f"{NAME}-reader-"

_COMMAND = ["python3", "-I", "-S", f"{FOLDER}/{WITH_A_FIREWALL.program}"]
_EXTRAS = ("args", "env", "envFrom", "targetContainerName", "volumeDevices", "workingDir")
_OPTIONS = ("appArmorProfile", "procMount", "seLinuxOptions", "windowsOptions")


def reader(number: int, image: str) -> Manifest:
    container = {"name": f"{READER_PREFIX}{number}", "image": image, "command": _COMMAND}
    return container | {"volumeMounts": [MOUNT], "securityContext": with_net_admin()}


# Of the ephemeral container `c`.
IS_A_READER = " && ".join(
    [
        f"c.name.startsWith('{READER_PREFIX}')",
        f"object.spec.?initContainers[?0].?name.orValue('') == '{FIREWALL}'",
        "c.image == object.spec.initContainers[0].image",
        f"c.?command.orValue([]) == {json.dumps(_COMMAND)}",
        *(f"!has(c.{field})" for field in _EXTRAS),
        "c.terminationMessagePath == '/dev/termination-log'",
        f"c.?volumeMounts.orValue([]).all(m, {IS_OUR_MOUNT} && !has(m.mountPropagation))",
        "c.?securityContext.?capabilities.?add.orValue([]) == ['NET_ADMIN']",
        "c.securityContext.capabilities.?drop.orValue([]) == ['ALL']",
        "!c.securityContext.?privileged.orValue(false)",
        *(f"!has(c.securityContext.{field})" for field in _OPTIONS),
        "c.securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault'",
    ]
)
