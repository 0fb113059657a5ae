"""The root program, configured by stack config alone."""

from pathlib import Path

import pulumi

from infra.config import parse_stack_config
from infra.errors import operator_errors
from infra.executor import Executor
from infra.guard import EgressGuard


def main() -> None:
    project = pulumi.get_project()
    with operator_errors("config: "):
        config = parse_stack_config(project, pulumi.runtime.get_config_env())
        policy = config.policy(_project_folder())

    guard = EgressGuard(
        "guard",
        image=config.image,
        namespace=config.namespace,
        policy=policy,
        direct_egress=config.direct_egress,
        create_namespace=config.create_namespace,
        keep_images=config.keep_images,
        removing=config.removing,
        enforce=config.enforce,
        inject=config.inject,
        firewall=config.firewall,
        allow_root=config.allow_root,
        socket_balancing=config.socket_balancing,
        deny_api_host=config.deny_api_host,
        image_pull_secrets=config.image_pull_secrets,
        image_registries=config.registries,
        servers=config.servers,
    )
    executors = []
    if config.executor:
        secret = pulumi.runtime.is_config_secret(f"{project}:executor")
        executors.append(
            Executor(
                "executor", guard, config.executor, holds_secrets=secret, outlives_guard=config.removing
            ).deployment
        )
    if config.callback_url:
        guard.verify(config.callback_url, after=executors, schedule=config.verify_schedule)

    pulumi.export("namespace", guard.namespace)
    pulumi.export("policy", guard.policy)


def _project_folder() -> Path:
    """Pulumi runs a program in the folder of its `main`, which may lie below the project's."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if any(folder.glob("Pulumi.y*ml"))), here)
