"""Protecting a pod spec."""

import pytest

from netpolicy import Policy
from netpolicy.render.pod.containers import MOUNT
from netpolicy.render.pod.spec import protect
from tests.unit.render.pod_cases import firewall_container, guard_with

POLICY = Policy(resolver=["10.96.0.53"])
DATABASE = {"host": "db", "address": "10.0.0.5", "port": 5432, "reason": "x"}
PROXIED = Policy(resolver=["10.96.0.53"], proxy={"address": "10.9.0.1", "port": 3128}, exceptions=[DATABASE])
PROXY = "http://10.9.0.1:3128"
FROM_SECRET = {"valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}}


def guarded(pod=(), **container):
    """Each is also checked to be guarded for good."""
    spec = protect({"containers": [{"name": "app", **container}], **dict(pod)}, guard_with(PROXIED))
    assert protect(spec, guard_with(PROXIED)) == spec
    return spec


def app(pod=(), **container):
    return guarded(pod, **container)["containers"][0]


def test_the_firewall_comes_first_and_the_rest_is_kept():
    app = {"name": "app", "env": [{"name": "A", "value": "1"}], "securityContext": {"runAsUser": 7}}
    spec = {"initContainers": [{"name": "migrate"}], "containers": [app], "volumes": [{"name": "tmp", "emptyDir": {}}]}
    result = protect(spec, guard_with(POLICY))
    assert [c["name"] for c in result["initContainers"]] == ["callback-guard-firewall", "migrate"]
    assert [v["name"] for v in result["volumes"]] == ["tmp", "callback-guard"]
    assert [e["name"] for e in result["containers"][0]["env"]] == ["A", "NETPOLICY_FILE"]
    assert result["containers"][0]["securityContext"]["runAsUser"] == 7
    assert result["initContainers"][1]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert app["securityContext"] == {"runAsUser": 7}
    assert protect(result, guard_with(POLICY)) == result


def test_null_is_absent():
    pod = dict.fromkeys(("volumes", "initContainers", "dnsConfig", "hostAliases", "securityContext", "resources"))
    assert guarded(pod, env=None, volumeMounts=None, securityContext={"capabilities": None}) == guarded()


def test_a_localhost_seccomp_profile_stays_in_force():
    local = {"seccompProfile": {"type": "Localhost", "localhostProfile": "mine.json"}}
    assert app(securityContext=local)["securityContext"].items() >= local.items()
    assert "seccompProfile" not in app({"securityContext": local})["securityContext"]


def test_a_container_that_waives_the_check_for_root_gets_it():
    context = app(securityContext={"runAsNonRoot": False, "runAsUser": 7})["securityContext"]
    assert (context["runAsNonRoot"], context["runAsUser"]) == (True, 7)


def test_dns_options_stay_and_searches_go():
    options = [{"name": "ndots", "value": "2"}]
    own = {"nameservers": ["8.8.8.8"], "searches": ["corp"], "options": options}
    assert guarded({"dnsConfig": own})["dnsConfig"] == {"nameservers": ["10.96.0.53"], "options": options}


def test_variables_keep_their_order_and_their_own_hosts():
    copy = {"name": "COPY", "value": "$(HTTPS_PROXY)"}
    assert app(env=[{"name": "HTTPS_PROXY", **FROM_SECRET}, copy, {"name": "NO_PROXY", "value": ".corp"}])["env"] == [
        {"name": "HTTPS_PROXY", "value": PROXY},
        copy,
        {"name": "NO_PROXY", "value": ".corp,localhost,db"},
        {"name": "NETPOLICY_FILE", "value": "/etc/netpolicy/policy.json"},
    ]


def test_hosts_by_reference_are_kept_by_reference():
    assert app(env=[{"name": "NO_PROXY", **FROM_SECRET}])["env"][:2] == [
        {"name": "NETPOLICY_OWN_NO_PROXY", **FROM_SECRET},
        {"name": "NO_PROXY", "value": "$(NETPOLICY_OWN_NO_PROXY),localhost,db"},
    ]


def test_an_exception_is_found_at_its_present_address_alone():
    own = [{"ip": "10.0.0.4", "hostnames": ["db"]}, {"ip": "127.0.0.1", "hostnames": ["z", "a"]}]
    assert guarded({"hostAliases": own})["hostAliases"] == [own[1], {"ip": "10.0.0.5", "hostnames": ["db"]}]


def test_an_older_firewall_is_replaced_and_keeps_what_is_harmless():
    mark = {"name": "NETPOLICY_DIGEST", "value": "abc"}
    old = firewall_container("old") | {
        "env": [mark, {"name": "LD_PRELOAD", "value": "/x"}],
        "volumeMounts": [MOUNT, {"name": "own", "mountPath": "/usr/sbin"}],
    }
    spec = guarded({"initContainers": [{"name": "first"}, old]})
    assert spec["initContainers"][0] == firewall_container("guard") | {"env": [mark]}
    assert protect(spec, guard_with(PROXIED), "new")["initContainers"][0]["env"] == [mark | {"value": "new"}]


SMALL, LARGE = {"limits": {"memory": "16Mi"}}, {"limits": {"cpu": 2, "memory": "1e9"}, "requests": {"cpu": "1"}}


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ([LARGE, SMALL], LARGE),
        ([SMALL, LARGE], LARGE),
        ([SMALL], SMALL),
        ([SMALL, {}], None),
        ([{"limits": {"cpu": 1, "nvidia.com/gpu": 1}, "claims": [{"name": "gpu"}]}], {"limits": {"cpu": 1}}),
    ],
)
def test_the_firewall_takes_the_resources_of_a_container_that_has_room_for_it(own, wanted):
    spec = protect({"containers": [{"name": "app", "resources": each} for each in own]}, guard_with(POLICY))
    assert spec["initContainers"][0].get("resources") == wanted


def test_containers_that_share_an_object_by_a_yaml_alias_are_guarded_apart():
    shared = {"runAsUser": 7}
    spec = guarded({"securityContext": shared}, securityContext=shared)
    assert spec["securityContext"] == shared == {"runAsUser": 7}
