"""What the API server and webhooks, which add things to every container, may add to the firewall's.

That container holds NET_ADMIN, so nothing may change what sh, nft or sha256sum run or read. Too many variables and
paths can do that to list them, so these are lists of what cannot. Each test is here in CEL and in Python.
"""

import json
import re

from netpolicy.render.layout import Manifest

_VARIABLES = (
    "(NETPOLICY|KUBERNETES|AWS|AZURE|GOOGLE|GCE|CLOUDSDK|OTEL|DD|NEW_RELIC|ELASTIC_APM|VAULT)_[A-Z0-9_]+",
    "(HTTPS?|FTP|ALL|NO)_PROXY|(https?|ftp|all|no)_proxy",
    "SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CAINFO|PIP_CERT",
    "TZ|JAVA_TOOL_OPTIONS|NODE_OPTIONS|PYTHONPATH|(POD|NODE|CLUSTER)_(NAME|NAMESPACE|IP)",
)
_FOLDERS = (
    "(var/)?run/secrets|opt|mnt",
    "etc/(ssl/certs|pki|localtime|timezone)|usr/(local/)?share/(ca-certificates|zoneinfo)",
    "(etc/)?([a-z0-9]+-)*(ca|certs?|certificates|tls|trust)(-[a-z0-9]+)*",
)
_VARIABLE = f"^({'|'.join(_VARIABLES)})$"
_PATH = f"^/({'|'.join(_FOLDERS)})(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*/?$"
# The kubelet writes these. Any other could hold a symbolic link that leads a second mount to /usr/sbin.
_SOURCES = ("projected", "configMap", "secret", "downwardAPI")

IS_HARMLESS_VARIABLE = f"e.name.matches({json.dumps(_VARIABLE)})"
IS_HARMLESS_MOUNT = (
    f"m.mountPath.matches({json.dumps(_PATH)}) && object.spec.?volumes.orValue([]).exists(v, v.name == m.name"
    f" && ({' || '.join(f'has(v.{source})' for source in _SOURCES)}))"
)


def is_harmless_variable(variable: Manifest) -> bool:
    return bool(re.fullmatch(_VARIABLE, variable["name"]))


def is_harmless_mount(mount: Manifest, volumes: list[Manifest]) -> bool:
    written = (volume["name"] for volume in volumes if not volume.keys().isdisjoint(_SOURCES))
    return bool(re.fullmatch(_PATH, mount.get("mountPath", ""))) and mount["name"] in written
