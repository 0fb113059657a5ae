"""Finding the cluster as kubectl and Pulumi do, where the Python client would do otherwise."""

import os
import ssl
from base64 import b64encode
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes
from urllib.request import getproxies

import yaml
from kubernetes import client
from kubernetes.client.rest import should_bypass_proxies
from kubernetes.config import ConfigException, kube_config, load_incluster_config
from urllib3.util import create_urllib3_context, parse_url

from netpolicy.core.errors import GuardError

_OVERRIDDEN = "callback-guard-override"
_USUAL = "~/.kube/config"
_IN_A_POD = "KUBERNETES_SERVICE_HOST"
_NEVER_PROXIED = "localhost,127.0.0.0/8,::1"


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
        loader = _loader(named or _USUAL, context, cluster)
        loader.load_and_set(settings)
    except (ConfigException, yaml.YAMLError) as error:
        cause = " ".join(str(error).split()) if isinstance(error, ConfigException) else "it is not YAML"
        raise GuardError(f"cannot use the kubeconfig: {cause}") from None
    return _client(settings, vars(loader).pop("proxy", None))  # the loader would put it back with each token


def _has_the_usual_file() -> bool:
    try:
        return Path(_USUAL).expanduser().is_file()
    except (OSError, RuntimeError):  # a pod's user may have no home
        return False


def _client(settings: Any, proxy_url: str | None = None) -> Any:
    settings.retries = 0
    _choose_proxy(settings, proxy_url)
    made = client.ApiClient(settings)
    if settings.verify_ssl and settings.ssl_ca_cert:
        # From Python 3.13 on, urllib3 insists on key identifiers. kubectl does not, and older EKS clusters have none.
        tls = create_urllib3_context()
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        made.rest_client.pool_manager.connection_pool_kw["ssl_context"] = tls
    return made


def _choose_proxy(settings: Any, proxy_url: str | None) -> None:
    """The kubeconfig's holds whatever NO_PROXY says, and ALL_PROXY counts for nothing.

    Requests and streams go through different libraries, which agree only on settings that are spelled out.
    """
    variables, settings.proxy = getproxies(), None
    if not (text := proxy_url or variables.get(settings.host.partition(":")[0])):
        return
    exempt = f"{_NEVER_PROXIED},{variables.get('no', '')}".replace("*.", ".")
    if not proxy_url and should_bypass_proxies(settings.host, exempt):
        settings.proxy, settings.no_proxy = "http://unused.invalid:1", "*"  # with none, a stream reads the variables
        return
    source = "the kubeconfig's proxy-url" if proxy_url else "the environment's proxy"
    try:
        url = parse_url(text if "://" in text else f"http://{text}")
    except ValueError:
        url = None
    if not url or not url.host:
        raise GuardError(f"cannot use {source}: it is not a URL")  # and may hold a password
    if url.scheme not in ("http", "https"):
        raise GuardError(f"cannot use {source}: {url.scheme} is not supported; name an HTTP proxy, or forward a port")
    settings.proxy = f"{url.scheme}://{url.host}:{url.port or (80 if url.scheme == 'http' else 443)}"
    settings.no_proxy = "none.invalid"
    if url.auth:
        secret = unquote_to_bytes(url.auth if ":" in url.auth else f"{url.auth}:")
        settings.proxy_headers = {"proxy-authorization": f"Basic {b64encode(secret).decode()}"}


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
