"""Finding the cluster as kubectl and Pulumi do, where the Python client would do otherwise."""

import os
import ssl
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client
from kubernetes.config import ConfigException, kube_config
from urllib3.util import create_urllib3_context

from netpolicy.core.errors import GuardError

_OVERRIDDEN = "callback-guard-override"


def api_client(kubeconfig: str | None, context: str | None, cluster: str | None) -> Any:
    """`kubeconfig` holds paths or, as Pulumi also allows, the text of one file. `cluster` replaces the context's."""
    settings = client.Configuration()
    try:
        _loader(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config", context, cluster).load_and_set(settings)
    except (ConfigException, yaml.YAMLError) as error:
        cause = " ".join(str(error).split()) if isinstance(error, ConfigException) else "it is not YAML"
        raise GuardError(f"cannot use the kubeconfig: {cause}") from None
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
