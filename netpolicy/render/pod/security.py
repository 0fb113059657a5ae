"""Pod Security `restricted`, restated, and the little else that a guarded pod cannot have.

Kubernetes' own enforcement would refuse the firewall container, and cannot exempt one container of a pod.

A `Ban` names something that only the pod's author can take out. It is stated once, and gives both the CEL for
admission and the same test in Python. The `settings` are those that guarding a pod fills in.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from netpolicy.render.layout import FIRST_CONTAINERS, FOLDER, NAME, PREDATES_LABEL, Manifest

HOST_NAMESPACES = ("hostNetwork", "hostPID", "hostIPC")

_HARMLESS_CAPABILITY = "NET_BIND_SERVICE"
# Those that a runtime gives root by default, less NET_RAW. A packet socket would pass the firewall unseen.
_ROOTS_CAPABILITIES = (
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "SETFCAP", "SETGID", "SETPCAP",
    "SETUID", "SYS_CHROOT",
)  # fmt: skip
_OR_ALLOW_ROOT = "or deploy the guard with allow_root: true"
# `kubectl describe` cuts a longer annotation short.
WHY_NO_ROOT = "The guard starts no image whose USER is root or a name: set runAsUser, or the guard's allow_root: true"
GVISOR = "gvisor|runsc"
_VOLUMES = (
    "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image", "persistentVolumeClaim", "projected", "secret",
)  # fmt: skip
_SYSCTLS = (
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
)
_SELINUX_TYPES = ("", "container_t", "container_init_t", "container_kvm_t", "container_engine_t")
_CONFINED = ("RuntimeDefault", "Localhost")
_HANDLERS = ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle.postStart", "lifecycle.preStop")
_APPARMOR_PREFIX, _APPARMOR_CONFINED = "container.apparmor.security.beta.", "^(runtime/default|localhost/.*|)$"
_IN_OUR_FOLDER = r"(^(\.?/)*etc/(\.?/)*|(^|/)\.\./(.*/)?)netpolicy(/|$)"  # however the path is spelled


class Condition(NamedTuple):
    """Of a container, which CEL calls `c`, or of a pod, which it calls `object`."""

    passes: str
    offences: Callable[[Manifest], Iterator[str]]


class Ban(NamedTuple):
    reason: str
    conditions: list[Condition]

    @property
    def passes(self) -> str:
        return " && ".join(condition.passes for condition in self.conditions)


def values_at(holder: Any, path: str) -> Iterator[Any]:
    """Those that are set, at a path such as `ports[].hostPort`."""
    if holder is None:
        return
    if not path:
        yield holder
        return
    step, _, rest = path.partition(".")
    found = holder.get(step.removesuffix("[]"))
    for each in (found or ()) if step.endswith("[]") else (found,):
        yield from values_at(each, rest)


def _condition(path: str, absent: object, test: str, offends: Callable[[Any], bool]) -> Condition:
    """`test` is the CEL that follows the value at `path`. The value counts as `absent` where it is not set."""
    root, _, fields = path.partition(".")
    outer, is_list, inner = fields.partition("[]")
    found, fallback = f"{root}.?{outer.replace('.', '.?')}", f".orValue({json.dumps(absent)})"
    if is_list:
        passes = f"{found}.orValue([]).all(x, x{inner and inner.replace('.', '.?') + fallback} {test})"
    else:
        passes = f"{found}{fallback} {test}"
    name = fields.removeprefix("spec.").replace("[]", "")
    return Condition(
        passes, lambda holder: (f"{name}: {json.dumps(v)}" for v in values_at(holder, fields) if offends(v))
    )


def _only(path: str, *allowed: object) -> Condition:
    return _condition(path, allowed[0], f"in {json.dumps(allowed)}", lambda value: value not in allowed)


def _never(path: str, banned: object, absent: object) -> Condition:
    return _condition(path, absent, f"!= {json.dumps(banned)}", lambda value: value == banned)


def _context_bans(context: str, allow_root: bool) -> list[Ban]:
    """What holds for the pod's security context and for each container's alike."""
    selinux = f"{context}.seLinuxOptions"
    no_root = Ban(f"replace runAsUser: 0 by another user, {_OR_ALLOW_ROOT}", [_never(f"{context}.runAsUser", 0, 1)])
    return [
        *([] if allow_root else [no_root]),
        Ban(
            "remove the Unconfined seccompProfile or appArmorProfile",
            [_only(f"{context}.{profile}.type", *_CONFINED) for profile in ("seccompProfile", "appArmorProfile")],
        ),
        Ban(
            "remove the custom SELinux type, user or role",
            [_only(f"{selinux}.type", *_SELINUX_TYPES), _only(f"{selinux}.user", ""), _only(f"{selinux}.role", "")],
        ),
        Ban("remove hostProcess", [_only(f"{context}.windowsOptions.hostProcess", False)]),
    ]


def _node_volumes(pod: Manifest) -> Iterator[str]:
    for volume in values_at(pod, "spec.volumes[]"):
        for kind, source in volume.items():
            if source is not None and kind not in ("name", *_VOLUMES):
                yield f"the {kind} volume {volume.get('name')}"


def _unconfined_annotations(pod: Manifest) -> Iterator[str]:
    for annotations in values_at(pod, "metadata.annotations"):
        for key, value in annotations.items():
            if key.startswith(_APPARMOR_PREFIX) and not re.match(_APPARMOR_CONFINED, value or ""):
                yield f"{key}: {value}"


def _mounts_in_our_folder(container: Manifest) -> Iterator[str]:
    for mount in values_at(container, "volumeMounts[]"):
        if re.search(_IN_OUR_FOLDER, mount.get("mountPath") or "") and not is_our_mount(mount):
            yield f"{mount.get('name')} at {mount['mountPath']}"


def _outside_our_folder(path: str) -> Condition:
    test = f".matches({json.dumps(_IN_OUR_FOLDER)}) == false"
    return _condition(path, "", test, lambda value: bool(re.search(_IN_OUR_FOLDER, value)))


def _volumes_of_our_name(pod: Manifest) -> Iterator[str]:
    for volume in values_at(pod, "spec.volumes[]"):
        source = volume.get("configMap") or {}
        if volume.get("name") == NAME and (source.get("name") != NAME or source.get("items")):
            yield "another volume of that name"


def _sparing_labels(pod: Manifest) -> Iterator[str]:
    return ("that label" for labels in values_at(pod, "metadata.labels") if PREDATES_LABEL in labels)


def is_our_mount(mount: Manifest) -> bool:
    whole = not mount.get("subPath") and not mount.get("subPathExpr")
    return whole and (mount.get("name"), mount.get("mountPath")) == (NAME, FOLDER)


IS_OUR_MOUNT = f"m.name == '{NAME}' && m.mountPath == '{FOLDER}' && !has(m.subPath) && !has(m.subPathExpr)"


def container_bans(allow_root: bool = False) -> list[Ban]:
    harmless = (_HARMLESS_CAPABILITY, *(_ROOTS_CAPABILITIES if allow_root else ()))
    return [
        Ban(
            "remove privileged and allowPrivilegeEscalation: true",
            [_only(f"c.securityContext.{key}", False) for key in ("privileged", "allowPrivilegeEscalation")],
        ),
        Ban(
            f"of the capabilities, add none but {', '.join(harmless)}",
            [_only("c.securityContext.capabilities.add[]", *harmless)],
        ),
        Ban("remove procMount", [_only("c.securityContext.procMount", "Default")]),
        Ban("remove hostPort", [_only("c.ports[].hostPort", 0)]),
        Ban(
            "remove host from probes and lifecycle hooks: the kubelet would dial it from outside the firewall",
            [_only(f"c.{handler}.{kind}.host", "") for handler in _HANDLERS for kind in ("httpGet", "tcpSocket")],
        ),
        *_context_bans("c.securityContext", allow_root),
    ]


def pod_bans(allow_root: bool = False) -> list[Ban]:
    unchecked = _only("object.spec.securityContext.runAsNonRoot", True)
    return [
        *(Ban(f"remove {key}", [_only(f"object.spec.{key}", False)]) for key in HOST_NAMESPACES),
        Ban(
            f"use no hostPath or other node-level volume; these are allowed: {', '.join(_VOLUMES)}",
            [
                Condition(
                    f"object.spec.?volumes.orValue([]).all(v, {' || '.join(f'has(v.{kind})' for kind in _VOLUMES)})",
                    _node_volumes,
                )
            ],
        ),
        Ban(
            "remove the sysctls that Pod Security does not list as safe",
            [_only("object.spec.securityContext.sysctls[].name", *_SYSCTLS)],
        ),
        Ban(
            "remove the unconfined AppArmor annotation",
            [
                Condition(
                    f"object.metadata.?annotations.orValue({{}}).all(k, !k.startsWith('{_APPARMOR_PREFIX}')"
                    f" || object.metadata.annotations[k].matches('{_APPARMOR_CONFINED}'))",
                    _unconfined_annotations,
                )
            ],
        ),
        *([] if allow_root else [Ban(f"remove runAsNonRoot: false from the pod, {_OR_ALLOW_ROOT}", [unchecked])]),
        *_context_bans("object.spec.securityContext", allow_root),
    ]


# The rest hold in the guarded namespace alone.

NOT_SPARED = Ban(
    f"remove the label {PREDATES_LABEL}: it is for pods that ran before the guard came",
    [Condition(f"!('{PREDATES_LABEL}' in object.metadata.?labels.orValue({{}}))", _sparing_labels)],
)

NO_ROOM_FOR_THE_GUARD = [
    Ban("run on Linux, as the guard's container does", [_only("object.spec.os.name", "linux")]),
    *(Ban(f"rename the container {it}", [_never("object.spec.containers[].name", it, "")]) for it in FIRST_CONTAINERS),
]


def executor_container_bans(allow_root: bool) -> list[Ban]:
    return [
        *container_bans(allow_root),
        Ban(
            f"mount nothing at or under {FOLDER}: the guard's policy is there",
            [
                Condition(
                    f"c.?volumeMounts.orValue([]).all(m, !m.mountPath.contains('netpolicy') || {IS_OUR_MOUNT}"
                    f" || !m.mountPath.matches({json.dumps(_IN_OUR_FOLDER)}))",
                    _mounts_in_our_folder,
                ),
                _outside_our_folder("c.terminationMessagePath"),  # the kubelet mounts a file there that can be written
                _outside_our_folder("c.volumeDevices[].devicePath"),
            ],
        ),
    ]


def executor_pod_bans(allow_root: bool) -> list[Ban]:
    return [
        *pod_bans(allow_root),
        *NO_ROOM_FOR_THE_GUARD,
        Ban(
            f"the volume {NAME} is the guard's ConfigMap, and must not be altered",
            [
                Condition(
                    f"object.spec.?volumes.orValue([]).all(v, v.name != '{NAME}'"
                    f" || v.?configMap.?name.orValue('') == '{NAME}' && !has(v.configMap.items))",
                    _volumes_of_our_name,
                )
            ],
        ),
        NOT_SPARED,
    ]


def no_gvisor(classes: Sequence[str]) -> Ban:
    """`classes` are those that are known to run it. One that is made later is known by its name."""
    pattern = "|".join([GVISOR, *(f"^{re.escape(name)}$" for name in classes)])
    test = f".matches({json.dumps(pattern)}) == false"
    return Ban(
        "the firewall does not load under gVisor: remove runtimeClassName, or deploy the guard with firewall: false",
        [_condition("object.spec.runtimeClassName", "", test, lambda name: bool(re.search(pattern, name)))],
    )


def dropped_capabilities(allow_root: bool) -> list[str]:
    """An image that runs as root tends to need the others, as to change a file's owner and then its own user."""
    return ["NET_ADMIN", "NET_RAW"] if allow_root else ["ALL"]


def _own_or_pods(field: str, default: str) -> str:
    return f"c.?securityContext.?{field}.orValue(object.spec.?securityContext.?{field}.orValue({default}))"


def settings(allow_root: bool = False) -> Iterator[tuple[str, str]]:
    """What a container `c` must have, and how to say so."""
    yield (
        "!c.?securityContext.?allowPrivilegeEscalation.orValue(true)",
        "set allowPrivilegeEscalation: false on every container",
    )
    drops, dropped = "c.?securityContext.?capabilities.?drop.orValue([])", dropped_capabilities(allow_root)
    yield (
        f"'ALL' in {drops} || {json.dumps(dropped)}.all(each, each in {drops})",
        f"set capabilities.drop: [{', '.join(dropped)}] on every container",
    )
    if not allow_root:
        yield _own_or_pods("runAsNonRoot", "false"), "set runAsNonRoot: true on the pod or on every container"
    yield (
        _own_or_pods("seccompProfile.?type", "''") + f" in {json.dumps(_CONFINED)}",
        "set seccompProfile.type: RuntimeDefault on the pod or on every container",
    )
