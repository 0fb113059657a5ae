"""Pods that no guarding can get admitted. The unit tests ask `refusals()`, and the integration tests an API server."""

from netpolicy import Policy
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIREWALL, FOLDER, GATE, NAME, PREDATES_LABEL
from netpolicy.render.pod.modes import WITH_A_FIREWALL

APP = {"name": "app", "image": "agent:1"}
BARE = {"containers": [APP]}
VOLUMES = [
    {"name": "own", "configMap": {"name": "own"}},
    {"name": NAME, "configMap": {"name": NAME}},
    {"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}},
]


def _mounting(path, name="own", **more):
    return {"volumeMounts": [{"name": name, "mountPath": path, **more}]}


# Each with the words by which `refusals()` names the offence.
_CONTEXTS = [
    ({"runAsUser": 0}, "runAsUser: 0"),
    ({"seccompProfile": {"type": "Unconfined"}}, 'seccompProfile.type: "Unconfined"'),
    ({"appArmorProfile": {"type": "Unconfined"}}, 'appArmorProfile.type: "Unconfined"'),
    ({"seLinuxOptions": {"type": "spc_t"}}, "spc_t"),
    ({"seLinuxOptions": {"role": "sysadm_r"}}, "sysadm_r"),
]
_CONTAINERS = [
    *(({"securityContext": context}, named) for context, named in _CONTEXTS),
    ({"securityContext": {"privileged": True}}, "privileged: true"),
    ({"securityContext": {"allowPrivilegeEscalation": True}}, "allowPrivilegeEscalation: true"),
    *(
        ({"securityContext": {"capabilities": {"add": ["NET_BIND_SERVICE", name]}}}, name)
        for name in ("NET_ADMIN", "NET_RAW", "CAP_SYS_ADMIN")
    ),
    ({"ports": [{"containerPort": 80}, {"containerPort": 81, "hostPort": 81}]}, "hostPort: 81"),
    ({"startupProbe": {"tcpSocket": {"host": "db.example", "port": 80}}}, "db.example"),
    ({"lifecycle": {"preStop": {"httpGet": {"host": "db.example", "port": 80}}}}, "db.example"),
    *(
        (_mounting(path), f"own at {path}")
        for path in (FOLDER, f"{FOLDER}/", "etc/netpolicy", "//etc/./netpolicy", "/tmp/../etc/netpolicy")
    ),
    (_mounting(f"{FOLDER}/policy.json", subPath="policy.json"), f"own at {FOLDER}/policy.json"),
    (_mounting(FOLDER, NAME, subPath="image"), f"{NAME} at {FOLDER}"),
    ({"terminationMessagePath": f"{FOLDER}/policy.json"}, "terminationMessagePath"),
    ({"volumeDevices": [{"name": "disk", "devicePath": f"{FOLDER}/policy.json"}]}, "devicePath"),
]
_PODS = [
    *(({"securityContext": context}, named) for context, named in _CONTEXTS),
    *(({key: True}, f"{key}: true") for key in ("hostNetwork", "hostPID", "hostIPC")),
    ({"securityContext": {"runAsNonRoot": False}}, "runAsNonRoot: false"),
    ({"securityContext": {"sysctls": [{"name": "net.ipv4.ip_forward", "value": "1"}]}}, "ip_forward"),
    ({"volumes": [{"name": "node", "hostPath": {"path": "/"}}]}, "the hostPath volume node"),
    ({"volumes": [{"name": "share", "nfs": {"server": "nas", "path": "/"}}]}, "the nfs volume share"),
    ({"volumes": [{"name": NAME, "emptyDir": {}}]}, "another volume"),
    ({"volumes": [{"name": NAME, "configMap": {"name": "own"}}]}, "another volume"),
    ({"os": {"name": "windows"}}, "windows"),
    *(({"containers": [APP | {"name": name}]}, name) for name in (FIREWALL, GATE)),
    ({"runtimeClassName": "gvisor"}, "firewall: false"),
]
_METADATA = [
    ({"labels": {PREDATES_LABEL: ""}}, "that label"),
    ({"annotations": {"container.apparmor.security.beta.kubernetes.io/app": "unconfined"}}, "app: unconfined"),
]
_SIDECAR = APP | {"name": "sidecar", "restartPolicy": "Always"}

# (spec, metadata, words)
REFUSED = [
    *(({"containers": [APP | own], "volumes": VOLUMES}, {}, named) for own, named in _CONTAINERS),
    *((BARE | {"initContainers": [_SIDECAR | own], "volumes": VOLUMES}, {}, named) for own, named in _CONTAINERS),
    *((BARE | own, {}, named) for own, named in _PODS),
    *((BARE, own, named) for own, named in _METADATA),
]


def guard_with(policy, image="guard", **options):
    """For a policy that names its own resolver."""
    return Guard.for_review(policy, "agents", image).with_options(**options)


def firewall_container(image):
    return WITH_A_FIREWALL.first_container(guard_with(Policy(), image).options)
