"""Images and what a guard makes of their registries. The integration tests ask an API server the same."""

from netpolicy import Policy
from tests.unit.cluster.fake import guard_of

GUARD = guard_of(
    Policy(deny_cidrs=["161.26.0.0/16"]),
    namespace="pulling",
    image="127.0.0.1:5000/guard:1",
    registries=["10.0.0.5:5000", "[fd00::5]:5000"],
)

NEVER = [
    "169.254.169.254/x:1",
    "169.254.169.254:80/latest/meta-data",
    "168.63.129.16/x",
    "[fd00:ec2::254]/x",
    "[::ffff:a9fe:a9fe]:80/x",
    "Metadata.Google.Internal/x",
    "0xA9FEA9FE:80/x",
    "2852039166:80/x",
    "0251.254.169.254/x",
    "169.254.43518/x",
    "169.254.169.254./x",
    "8.8.8.256/x",
]
UNLESS_LISTED = [
    "10.0.0.6:5000/x",
    "10.0.0.5:5001/x",
    "10.0.0.5/x",
    "127.0.0.1:10250/x",
    "localhost:10250/x",
    "172.31.255.255/x",
    "161.26.0.1/x",  # the operator's range
    "35.200.1.2/x",  # the control plane
    "[fd00::6]:5000/x",
]
HONEST = [
    "agent",
    "agent:10.0.0.1",
    "10.0.0.1:5000",  # a name and its tag
    "1234/agent",
    "metadata/agent",
    "localhost/agent:1",
    "registry.example.com:5000/169.254.169.254/agent@sha256:" + "0" * 64,
    "123456789012.dkr.ecr.eu-west-1.amazonaws.com/agent",
    "10.0.0.6.registry.example/agent",
    "172.32.0.0:5000/agent",
    "127.0.0.1:5000/team/agent:2",  # where the guard's image comes from
    "10.0.0.5:5000/agent",
    "[fd00::5]:5000/agent",
]


def pods_with(image):
    app, other = {"name": "app", "image": "agent"}, {"name": "other", "image": image}
    return [
        {"containers": [app, other]},
        {"containers": [app], "initContainers": [other]},
        {"containers": [app], "volumes": [{"name": "model", "image": {"reference": image}}]},
    ]
