"""What a real cluster has beside the agents: its own DNS, and a database. Only the tests that need them start them."""

from functools import cache

from tests.lab import images, pods
from tests.lab.node import CLUSTER_DNS, apply, import_image, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import OTHER_DNS

REDIS = {
    "name": "redis",
    "image": images.SERVICES,
    "command": ["redis-server", "--protected-mode", "no", "--save", "", "--dir", "/tmp"],
    "ports": [{"name": "redis", "containerPort": 6379}],
    "readinessProbe": {"tcpSocket": {"port": 6379}, "periodSeconds": 1},
}
_COREFILE = f""".:5353 {{
  kubernetes cluster.local in-addr.arpa ip6.arpa {{
    ttl 5
    fallthrough in-addr.arpa ip6.arpa
  }}
  forward . {OTHER_DNS}
  ready
}}
"""


def _object(version, kind, name, namespace, **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **body}


@cache
def start_cluster_dns():
    """CoreDNS behind the Service kube-system/kube-dns, for the rest of the run. It also imports Redis' image."""
    import_image(images.services())
    labels = {"k8s-app": "kube-dns", "app.kubernetes.io/name": "coredns"}
    ports = [{"name": name, "protocol": protocol} for name, protocol in (("dns", "UDP"), ("dns-tcp", "TCP"))]
    container = {
        "name": "coredns",
        "image": images.SERVICES,
        "command": ["/coredns", "-conf", "/etc/coredns/Corefile"],
        "ports": [port | {"containerPort": 5353} for port in ports],
        "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns"}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 2},
    }
    pod = {
        "serviceAccountName": "coredns",
        "containers": [container],
        "volumes": [{"name": "config", "configMap": {"name": "coredns"}}],
    }
    deployment = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    service = {
        "selector": {"k8s-app": "kube-dns"},
        "clusterIP": CLUSTER_DNS,
        "ports": [port | {"port": 53, "targetPort": port["name"]} for port in ports],
    }
    kubectl("create", "serviceaccount", "coredns", "-n", "kube-system")
    kubectl("create", "clusterrolebinding", "coredns", "--clusterrole=view", "--serviceaccount=kube-system:coredns")
    apply(_object("v1", "ConfigMap", "coredns", "kube-system", data={"Corefile": _COREFILE}))
    apply(_object("v1", "Service", "kube-dns", "kube-system", spec=service))
    apply(_object("apps/v1", "Deployment", "coredns", "kube-system", spec=deployment))
    eventually(lambda: pods.ready_pods("kube-system", name="coredns"), pause=0.5)


def start_redis(namespace, name="redis", headless=False):
    """A StatefulSet of one pod, and a Service of the same name."""
    start_cluster_dns()
    labels = {"app.kubernetes.io/name": name}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [REDIS], "terminationGracePeriodSeconds": 1}}
    spec = {"serviceName": name, "selector": {"matchLabels": labels}, "template": template}
    service = {"selector": labels, "ports": [{"port": 6379, "targetPort": "redis"}]}
    apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
    apply(_object("v1", "Service", name, namespace, spec=service | ({"clusterIP": "None"} if headless else {})))
    apply(_object("apps/v1", "StatefulSet", name, namespace, spec=spec))
    [pod] = eventually(lambda: pods.ready_pods(namespace, name=name), pause=0.5)
    return pod
