"""Which certificate authorities are trusted.

Invariant: if the operator names a trust store, no other is used, even if theirs is empty.
"""

import os
import ssl
from pathlib import Path

import httpx

from executor_client.core.report import logger


def tls_context() -> ssl.SSLContext:
    """On the system's trust store or, in an image without one, on the bundle that an unguarded httpx would use."""
    context, paths = ssl.create_default_context(), ssl.get_default_verify_paths()
    # OpenSSL loads a folder's certificates only when it needs them, by names that end in a number.
    folders = os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)
    if not context.cert_store_stats()["x509"] and not any(any(Path(each).glob("*.[0-9]")) for each in folders):
        if named := [name for name in (paths.openssl_cafile_env, paths.openssl_capath_env) if os.environ.get(name)]:
            logger.error("no CA certificate is found by %s, so every delivery will fail", " or ".join(named))
        else:
            logger.warning("the system has no CA certificates, so httpx's bundle is used; install ca-certificates")
            context = httpx.create_ssl_context(trust_env=False)
    context.set_alpn_protocols(["http/1.1"])
    return context
