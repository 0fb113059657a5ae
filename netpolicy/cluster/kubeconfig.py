"""Finding the cluster as kubectl and Pulumi do, where the Python client would do otherwise."""

import os
import ssl
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client
from kubernetes.config import ConfigException, kube_config, load_incluster_config
from urllib3.util import create_urllib3_context

from netpolicy.core.errors import GuardError

_OVERRIDDEN = "callback-guard-override"
_USUAL = "~/.kube/config"
_IN_A_POD = "KUBERNETES_SERVICE_HOST"


def api_client(kubeconfig: str | None, context: str | None, cluster: str | None) -> Any:
    """`kubeconfig` holds paths or, as Pulumi also allows, the text of one file. `cluster` replaces the context's.

    In a pod, with no kubeconfig named or in its usual place, the pod's ServiceAccount is used.
    """
    settings, named = client.Configuration(), kubeconfig or os.environ.get("KUBECONFIG")
    if _IN_A_POD in os.environ and not (named or context or cluster or _has_the_usual_file()):
        try:
            load_incluster_config(settings)
        except ConfigException as error:
            raise GuardError(f"there is no kubeconfig, and this pod's ServiceAccount cannot be used: {error}") from None
        return _client(settings)
    try:
        _loader(named or _USUAL, context, cluster).load_and_set(settings)
    except (ConfigException, yaml.YAMLError) as error:
        cause = " ".join(str(error).split()) if isinstance(error, ConfigException) else "it is not YAML"
        raise GuardError(f"cannot use the kubeconfig: {cause}") from None
    return _client(settings)


def _has_the_usual_file() -> bool:
    try:
        return Path(_USUAL).expanduser().is_file()
    except (OSError, RuntimeError):  # a pod's user may have no home
        return False


def _client(settings: Any) -> Any:
    settings.retries = 0
    made = client.ApiClient(settings)
    if settings.verify_ssl and settings.ssl_ca_cert:
        # From Python 3.13 on, urllib3 insists on key identifiers. kubectl does not, and older EKS clusters have none.
        tls = create_urllib3_context()
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        made.rest_client.pool_manager.connection_pool_kw["ssl_context"] = tls
    return made


def _loader(source: str, context: str | None, cluster: str | None) -> Any:
    if isinstance(text := yaml.safe_load(source), dict):
        merged, files, save = kube_config.ConfigNode("kubeconfig", text), [text], None
    else:
        paths = [path for part in source.split(os.pathsep) if (path := Path(part).expanduser()).is_file()]
        merger = kube_config.KubeConfigMerger(os.pathsep.join(str(path) for path in paths if path.stat().st_size))
        merged, files, save = merger.config, list(merger.config_files.values()), merger.save_changes
    if not files:
        raise ConfigException(f"there is none at {source:.200}")
    # The first file that names a current context decides. The Python client would take the last.
    if not (context := context or next(filter(None, (file.get("current-context") for file in files)), None)):
        raise ConfigException("it names no current context")
    if cluster:
        chosen = merged["contexts"].get_with_name(context)["context"].value
        merged.value["contexts"].append({"name": (context := _OVERRIDDEN), "context": {**chosen, "cluster": cluster}})
    return kube_config.KubeConfigLoader(merged, context, config_base_path=None, config_persister=save)
