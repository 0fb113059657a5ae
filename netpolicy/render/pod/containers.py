"""What the guard's own containers share, and what it takes away from everybody else's."""

from netpolicy.render.layout import FOLDER, NAME, USER, Manifest
from netpolicy.render.pod.security import dropped_capabilities

MOUNT = {"name": NAME, "mountPath": FOLDER, "readOnly": True}
VOLUME = {"name": NAME, "configMap": {"name": NAME}}
SECCOMP = {"type": "RuntimeDefault"}


def unprivileged(*, fixed_user: bool = False) -> Manifest:
    """The security context of our own containers. Without a fixed user they take the pod's, or else the image's."""
    user = {"runAsUser": USER, "runAsGroup": USER} if fixed_user else {}
    return restricted({**user, "readOnlyRootFilesystem": True})


def unprivileged_in(spec: Manifest) -> Manifest:
    """For one that is added to somebody else's running pod."""
    return unprivileged(fixed_user=spec.get("securityContext", {}).get("runAsUser") == 0)


def with_net_admin() -> Manifest:
    return {
        **unprivileged(fixed_user=True),
        "runAsUser": 0,  # Kubernetes gives added capabilities to root alone
        "runAsNonRoot": False,
        "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]},
    }


def restricted(context: Manifest, *, inherits_profile: bool = False, allow_root: bool = False) -> Manifest:
    capabilities = context.get("capabilities", {})
    own = capabilities.get("drop", [])
    drops = [*own, *(each for each in dropped_capabilities(allow_root) if {each, "ALL"}.isdisjoint(own))]
    return {
        **({} if inherits_profile else {"seccompProfile": dict(SECCOMP)}),
        **context,
        **({} if allow_root else {"runAsNonRoot": True}),
        "allowPrivilegeEscalation": False,
        "capabilities": {**capabilities, "drop": drops},
    }
