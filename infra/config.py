"""Stack config: the policy's keys, and the few that say where and what to deploy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field

from netpolicy import Policy, PolicyError
from netpolicy.core.document import Section, read_document
from netpolicy.core.fields import KubernetesName, Port
from netpolicy.core.verdict import CallbackRejected, check_url
from netpolicy.render.facts import KEEP_IMAGES
from netpolicy.render.layout import DEFAULT_NAMESPACE
from netpolicy.render.pod.registries import registry_of
from netpolicy.render.server_options import ServerOptions

Image = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:/@-]*$")]


class ExecutorConfig(Section):
    """An executor Deployment and its Service."""

    image: Image
    port: Port = 8080
    replicas: Annotated[int, Field(ge=0)] = 2
    command: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    env_from_secret: str | None = None
    """A Secret in the guarded namespace, whose keys become variables."""
    memory: str = "512Mi"


class StackConfig(Policy):
    """The config of a stack that deploys the guard."""

    image: Image
    """The image built from the Containerfile."""
    namespace: KubernetesName = DEFAULT_NAMESPACE
    create_namespace: bool = True
    direct_egress: bool = False
    policy_file: str | None = None
    """A YAML or JSON file with the policy, relative to Pulumi.yaml. It takes the place of the policy's keys here."""
    keep_images: Annotated[int, Field(ge=0)] = KEEP_IMAGES
    removing: bool = False
    enforce: bool = True
    inject: bool = True
    firewall: bool = True
    allow_root: bool = False
    socket_balancing: bool | None = None
    deny_api_host: bool = True
    image_pull_secrets: tuple[str, ...] = ()
    image_registries: tuple[str, ...] = ()
    """Registries at forbidden addresses that guarded pods may pull from, such as 10.0.0.5:5000."""
    servers: ServerOptions = Field(default_factory=ServerOptions)
    executor: ExecutorConfig | None = None
    callback_url: str | None = None
    """An approved public receiver. With it, every `pulumi up` ends by verifying the guard."""
    verify_schedule: str | None = None
    """A cron schedule, on which a CronJob verifies the guard too. It needs `callback_url`."""

    @property
    def registries(self) -> tuple[str, ...]:
        """The executor's image is the operator's own choice, so its registry needs no entry."""
        own = registry_of(self.executor.image) if self.executor else ""
        return (*self.image_registries, own) if own else self.image_registries

    def policy(self, project_folder: Path = Path()) -> Policy:
        """Also refuses a `callback_url` that the policy does not allow."""
        if not self.policy_file:
            policy = Policy.parse({key: value for key, value in self.settings().items() if key in Policy.model_fields})
        elif both := sorted(self.model_fields_set & Policy.model_fields.keys()):
            raise PolicyError(f"{both[0]}: cannot be used together with policy_file; move it into that file")
        else:
            policy = Policy.load(project_folder / self.policy_file)
        if self.verify_schedule and not self.callback_url:
            raise PolicyError("verify_schedule: needs callback_url, the receiver that each run sends a callback to")
        if self.callback_url:
            try:
                check_url(self.callback_url, policy)
            except CallbackRejected as error:
                raise PolicyError(f"callback_url: {error}") from None
        return policy


def parse_stack_config(project: str, values: Mapping[str, str]) -> StackConfig:
    """From Pulumi's own form: keys with a namespace, and lists and objects as JSON text."""
    ours: dict[str, object] = {}
    for full_key, text in values.items():
        space, _, key = full_key.rpartition(":")
        if space == project:
            try:
                ours[key] = read_document(text.encode()) if text.lstrip()[:1] in ("[", "{") else text or None
            except PolicyError as error:
                raise PolicyError(f"{key}: {error}") from None
        elif space not in ("kubernetes", "pulumi") and key in StackConfig.model_fields:
            raise PolicyError(f"{full_key}: would be ignored; did you mean {project}:{key}?")
    return StackConfig.parse(ours)
