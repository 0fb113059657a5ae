"""The cluster that we talk to is the one that kubectl and Pulumi would."""

import json
import ssl

import pytest
import trustme
import urllib3.util.ssl_

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.kubeconfig import api_client
from netpolicy.core.errors import GuardError


@pytest.fixture
def files(tmp_path, monkeypatch):
    def write(name, current=True, **cluster):
        entries = {
            "cluster": {"server": f"https://{name}.example", **cluster},
            "user": {"token": name},
            "context": {"cluster": name, "user": name},
        }
        lists = {f"{kind}s": [{"name": name, kind: entry}] for kind, entry in entries.items()}
        (tmp_path / name).write_text(json.dumps({"current-context": name * current, **lists}))

    monkeypatch.chdir(tmp_path)
    write("prod"), write("staging"), write("nameless", current=False), (tmp_path / "empty").touch()
    return write


@pytest.mark.parametrize(
    ("variable", "options", "host"),
    [
        ("prod:staging", {}, "prod"),
        ("staging:prod", {}, "staging"),
        ("gone:empty:nameless:staging:prod", {}, "staging"),
        ("prod:staging", {"context": "staging"}, "staging"),
        ("prod:staging", {"cluster": "staging"}, "staging"),
        ("prod", {"kubeconfig": "staging"}, "staging"),
    ],
    ids=str,
)
def test_which_cluster(files, monkeypatch, variable, options, host):
    monkeypatch.setenv("KUBECONFIG", variable)
    assert Cluster(**options).host == f"{host}.example"


def test_the_text_of_a_kubeconfig_will_do(files, tmp_path):
    assert Cluster((tmp_path / "staging").read_text()).host == "staging.example"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["gone"], "there is none at gone"), (["nameless"], "no current context"), (["prod", "test"], "name test")],
)
def test_a_bad_kubeconfig_is_one_line(files, arguments, cause):
    with pytest.raises(GuardError, match=f"^cannot use the kubeconfig: .*{cause}"):
        Cluster(*arguments)


def test_its_proxy_is_used(files):
    files("behind", **{"proxy-url": "http://proxy.example:3128"})
    assert api_client("behind", None, None).rest_client.pool_manager.proxy.host == "proxy.example"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("socks5://me:s3cret@proxy.example:1080", "socks5 is not supported; name an HTTP proxy, or forward a port"),
        ("http://me:s3cret@proxy.example:port", "it is not a URL"),
        ("http://", "it is not a URL"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_one_line(files, monkeypatch, url, cause):
    files("behind", **{"proxy-url": url})
    with pytest.raises(GuardError, match=f"^cannot use the kubeconfig's proxy-url: {cause}$"):
        Cluster("behind")
    monkeypatch.setenv("https_proxy", url)
    with pytest.raises(GuardError, match=f"^cannot use the environment's proxy: {cause}$"):
        Cluster("prod")


def test_a_stream_through_a_tls_proxy_is_one_line(files):
    files("behind", **{"proxy-url": "https://proxy.example"})
    with pytest.raises(GuardError, match=r"needs an http:// proxy, not https://proxy\.example:443$"):
        Cluster("behind").stream("exec", "agents", "agent", "app")


def test_a_certificate_is_verified_as_kubectl_would_on_any_python(files, monkeypatch):
    trustme.CA().cert_pem.write_to_path("ca.pem")
    files("eks", **{"certificate-authority": "ca.pem"})
    with monkeypatch.context() as patch:
        patch.setattr(urllib3.util.ssl_.sys, "version_info", (3, 13))
        assert urllib3.util.create_urllib3_context().verify_flags & ssl.VERIFY_X509_STRICT
        tls = api_client("eks", None, None).rest_client.pool_manager.connection_pool_kw["ssl_context"]
    assert (tls.verify_mode, tls.verify_flags & ssl.VERIFY_X509_STRICT) == (ssl.CERT_REQUIRED, 0)
