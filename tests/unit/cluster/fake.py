"""A Kubernetes API in memory, behind the real `Cluster`. It stores objects, and runs no controller."""

import json
from itertools import count

from netpolicy import Policy
from netpolicy.cluster.api import Cluster, ClusterError, _path
from netpolicy.cluster.discovery import with_cluster_addresses
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIREWALL, RULES_FILE, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.spec import protect
from netpolicy.render.text import checksum

SERVICES = {"resolver": ["10.96.0.53"], "gateway": ["10.96.0.44"], "canary": ["10.96.0.99"]}
_uids = count()


class FakeCluster(Cluster):
    host = "35.200.1.2"

    def __init__(self):
        self.objects, self.requests = {}, []
        self.add(manifest("Namespace", "kube-system"))
        self.add(manifest("ServiceCIDR", "kubernetes", spec={"cidrs": ["10.96.0.0/12"]}))
        self.add(node("first", "10.0.0.1"))

    def add(self, new):
        """Gives the stored object, which a test may change."""
        stored = json.loads(json.dumps(new, default=lambda unknown: None))
        stored["metadata"].setdefault("uid", f"uid-{next(_uids)}")
        collection = _path(new["kind"], new["metadata"].get("namespace"), version=new.get("apiVersion"))
        self.objects[f"{collection}/{new['metadata']['name']}"] = stored
        return stored

    def request(self, method, path, body=None, query=None, kind=None):
        self.requests.append((method, path))
        if method == "POST":
            return body if "dryRun" in query else self.add(body)
        if method == "GET" and query:
            return self._page(path, query)
        if path not in self.objects:
            raise ClusterError("not found", 404)
        if method == "PATCH":
            _merge(self.objects[path], body)
        return self.objects.pop(path) if method == "DELETE" else self.objects[path]

    def _page(self, path, query):
        wanted = dict(pair.split("=") for pair in query["labelSelector"].split(",") if pair).items()
        plural = path.rpartition("/")[2]
        items = [
            each
            for key, each in self.objects.items()
            if key.split("/")[-2] == plural
            and ("/namespaces/" not in path or key.startswith(f"{path}/"))
            and wanted <= each["metadata"].get("labels", {}).items()
        ]
        end = int(query.get("continue", 0)) + query["limit"]
        return {"items": items[end - query["limit"] : end], "metadata": {"continue": str(end) * (end < len(items))}}


def _merge(target, patch):
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            _merge(target.setdefault(key, {}), value)
        else:
            target[key] = value


def node(name, address, pods=("10.244.0.0/24",)):
    status = {"addresses": [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}]}
    return manifest("Node", name, spec={"podCIDRs": list(pods)}, status=status)


def running(name, namespace, spec, labels=None, rules=None):
    """A ready pod, whose firewall container has loaded `rules`."""
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "podIPs": [{"ip": "10.244.0.9"}]}
    if rules is not None:
        ended = {"exitCode": 0, "message": f"{checksum(rules)}  -\n"}
        status["initContainerStatuses"] = [{"name": FIREWALL, "state": {"terminated": ended}}]
    pod = manifest("Pod", name, namespace, labels, spec=spec, status=status)
    pod["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    return pod


def guard_of(intent=None, **facts):
    facts = {"namespace": "agents", "image": "guard:1", "egress": "gateway", **SERVICES, **facts}
    intent = intent or Policy()
    return with_cluster_addresses(Guard.from_facts(intent, facts), FakeCluster())


def executor_of(guard, name="executor"):
    spec = protect({"containers": [{"name": "app", "image": "agent"}]}, guard, "mark")
    return running(name, "agents", spec, rules=manifests(guard).pod_config["data"][RULES_FILE])


def deployed_cluster(guard):
    """With all of the guard's objects, a pod of each server, and one executor."""
    cluster, rendered = FakeCluster(), manifests(guard)
    for each in rendered:
        cluster.add(each)
    for role, server in rendered.servers.items():
        template = server.deployment["spec"]["template"]
        labels, rules = template["metadata"]["labels"], server.files.get(RULES_FILE)
        cluster.add(running(role, "agents-guard", template["spec"], labels, rules))
    cluster.add(executor_of(guard))
    return cluster
