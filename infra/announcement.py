"""A ConfigMap that stands for all that an update writes to the cluster past Pulumi.

Pulumi would change the pods' ConfigMap by deleting it first, so the update changes that itself. This one holds the
policy as the operator wrote it, and a mark that is new whenever such a write is due. That does two things:

- A preview shows every change as a diff.
- A program cannot ask which command runs it. If the new mark does not reach the cluster, Pulumi is applying nothing,
  as under `refresh --run-program` or `destroy --run-program`, and the update must write nothing either.
"""

import secrets

import pulumi

from infra import resources
from infra.plan import Plan
from infra.steps import Steps
from netpolicy.cluster.api import ClusterError
from netpolicy.render.layout import NAME, POLICY_FILE, Manifest, describe, manifest, servers_namespace
from netpolicy.render.manifests.pod_config import compact

_MARK = f"{NAME}/change"


async def announce(steps: Steps, plan: Plan) -> None:
    """Nothing depends on it, so that Pulumi can replace it."""
    data = {POLICY_FILE: compact(plan.draft.intent.settings())}
    wanted = manifest("ConfigMap", "policy", servers_namespace(plan.options.namespace), data=data)
    mark = _mark_of(await steps.live(wanted))
    if not mark or plan.has_writes_of_its_own:
        mark = secrets.token_hex(6)
    wanted["metadata"]["annotations"] = {_MARK: mark}
    await resources.done([resources.resource(f"{steps.prefix}-policy", wanted, steps.options())])

    if steps.is_applying:
        if not (live := await steps.live(wanted)):
            raise ClusterError(f"{describe(wanted)} is missing. Run `pulumi up --refresh` to repair that")
        if _mark_of(live) != mark:
            steps.is_passed_over = True
            pulumi.log.warn("this command does not update the guard, so its changes wait for `pulumi up`", steps.parent)


def _mark_of(live: Manifest | None) -> str:
    return str(live["metadata"].get("annotations", {}).get(_MARK, "")) if live else ""
