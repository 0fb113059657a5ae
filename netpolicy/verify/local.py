"""Verifying a network namespace of this machine, where there is no NetworkPolicy and no admission."""

import re
import subprocess
import sys

from netpolicy.core.policy import Policy
from netpolicy.namespace import Namespace, NamespaceError, run_nft
from netpolicy.render.layers.nftables import PROBE_TABLE, TABLE, executor_rules
from netpolicy.verify.firewall import firewall_checks
from netpolicy.verify.path import approved_url, path_checks
from netpolicy.verify.report import Check, Layer, Verification, check
from netpolicy.verify.session import PYTHON_ARGUMENTS, Session

_REFUSED = re.compile(r"\t+elements = \{[^}]* counter \}\n")  # what the firewall has recorded


def verify_namespace(namespace: Namespace, policy: Policy, callback_url: str) -> Verification:
    approved, families = approved_url(callback_url, policy), namespace.families()
    command = [sys.executable, *PYTHON_ARGUMENTS]
    pipe = subprocess.PIPE
    with namespace.call(lambda: subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)) as prober:
        assert prober.stdin and prober.stdout
        session = Session(prober.stdin.write, prober.stdout.readline)
        checks = [_drift(namespace, policy), *firewall_checks(session, policy, families)]
        checks += path_checks(session, policy, approved, families)
    return Verification(namespace.label, checks, on_trial=not policy.enforce_partners)


def _drift(namespace: Namespace, policy: Policy) -> Check:
    """The kernel rewrites rules as it takes them, so ours go through it too, in a namespace made for the moment."""
    load_and_list = ["unshare", "--net", "sh", "-c", "nft --file - && nft --stateless list ruleset"]
    wanted = run_nft(load_and_list, executor_rules(policy))
    try:
        live = "".join(namespace.nft("--stateless", "list", "table", "inet", name) for name in (TABLE, PROBE_TABLE))
    except NamespaceError:
        live = ""
    problem = "they differ; run netpolicy apply" if live else "a table is missing; run netpolicy apply"
    return check(
        Layer.NFTABLES, "the kernel holds the policy's rules", _REFUSED.sub("", live) == wanted, "yes", problem
    )
