"""The CronJob that verifies the guard between updates, as Pulumi resources."""

from typing import Any

import pulumi

from infra.plan import Plan
from infra.resources import resource
from infra.steps import Steps
from netpolicy import PolicyError
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.core import ports
from netpolicy.render.facts import Options
from netpolicy.render.layout import VERIFY, Manifest, manifest, servers_namespace
from netpolicy.render.manifests import schedule
from netpolicy.verify import CALLBACK_VARIABLE


def require_a_schedule(cluster: Cluster, plan: Plan, when: str) -> None:
    """The API server reads it, in a dry run. The job's own namespace may not exist yet."""
    job = schedule.cron_job(plan.options, when, VERIFY, CALLBACK_VARIABLE)
    try:
        cluster.create(job | {"metadata": {"generateName": VERIFY, "namespace": "default"}}, dry_run=True)
    except ClusterError as error:
        if cause := str(error).partition("spec.schedule: ")[2]:
            raise PolicyError(f'verify_schedule: {cause}. Write a cron schedule, such as "17 * * * *"') from None


async def deploy(
    steps: Steps, options: Options, when: str, callback_url: pulumi.Input[str], *, image_known: bool
) -> None:
    home, code = servers_namespace(options.namespace), schedule.code(options.namespace)
    secret = manifest("Secret", VERIFY, home, stringData={schedule.URL_KEY: pulumi.Output.secret(callback_url)})
    needed = [*schedule.surroundings(options.namespace, _api_ports(steps.cluster)), code, secret]
    await steps.add([_resource(steps, each, options) for each in needed])
    job = schedule.cron_job(options, when, code["metadata"]["name"], CALLBACK_VARIABLE)
    await steps.add([_resource(steps, job if image_known else job | {"spec": pulumi.UNKNOWN}, options)])


def _resource(steps: Steps, rendered: Manifest, options: Options) -> Any:
    where = "-executors" if rendered["metadata"].get("namespace") == options.namespace else ""
    return resource(f"{steps.prefix}-{VERIFY}{where}", rendered, steps.options())


def _api_ports(cluster: Cluster | None) -> list[int]:
    """The Service's, and those behind it: CNIs differ in which of the two a NetworkPolicy sees."""
    parts = cluster.endpoint_slices("kubernetes", "default") if cluster else ()
    return [ports.HTTPS, *(each["port"] for part in parts for each in part.get("ports") or ())]
