"""`protect()` for a workload's manifest: applied to it, or as a strategic merge patch."""

from netpolicy.core.document import PolicyError
from netpolicy.render.documents import ManifestError
from netpolicy.render.layout import Manifest
from netpolicy.render.pod import protect
from netpolicy.render.pod_config import Deployed
from netpolicy.render.workloads import field, pod_specs


def name_of(workload: Manifest) -> str:
    """Such as "Job agents/migrate", also for one that has no name yet."""
    name = field(workload, "metadata", "name") or field(workload, "metadata", "generateName") or "without a name"
    namespace = field(workload, "metadata", "namespace")
    return f"{workload['kind']} {namespace}/{name}" if namespace else f"{workload['kind']} {name}"


def guard_in_place(workload: Manifest, deployed: Deployed) -> None:
    for spec in pod_specs(workload):
        try:
            _check_shape(spec)
            guarded = _protect(spec, deployed)
        except PolicyError as error:
            raise ManifestError(f"{name_of(workload)}: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise ManifestError(f"{name_of(workload)}: its pod spec is malformed ({error!r})") from None
        spec.clear()
        spec.update(guarded)


def _protect(spec: Manifest, deployed: Deployed) -> Manifest:
    return protect(spec, deployed.policy, deployed.facts.image, pull_secrets=deployed.facts.pull_secrets)


def _check_shape(spec: Manifest) -> None:
    if not spec.get("containers"):
        raise PolicyError("its pod has no containers")
    for key in ("containers", "initContainers", "volumes"):
        entries = spec.get(key) or []
        if not isinstance(entries, list) or any(field(entry, "name") is None for entry in entries):
            raise PolicyError(f"{key} must be a list in which each entry has a name")
