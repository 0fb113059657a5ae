"""The versions of a2a-sdk that there is an adapter for.

The `[a2a]` extra names no version, so that installing it never moves an application's SDK or framework. The version is
judged here instead, before anything is imported from the SDK.
"""

import re
from importlib import metadata

_LOWEST_0_3 = (0, 3, 7)  # before it, a task never ends once its streaming client has left
_LOWEST_1 = (1, 4, 1)


def is_sdk_0_3() -> bool:
    """False for 1.x. ImportError for a version that has no adapter."""
    try:
        version = metadata.version("a2a-sdk")
    except metadata.PackageNotFoundError:
        return False  # it is missing, which importing it will say, or was bundled without its metadata
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if _LOWEST_0_3 <= release < (0, 4) or _LOWEST_1 <= release < (2,):
        return release < _LOWEST_1
    old, new = (".".join(map(str, lowest)) for lowest in (_LOWEST_0_3, _LOWEST_1))
    raise ImportError(
        f"PushGuard does not support a2a-sdk {version}; install 'a2a-sdk>={new},<2', "
        f"or 'a2a-sdk>={old},<0.4' if your framework needs 0.3"
    )
