"""The guard around one command on a Linux host: a node in miniature, made of namespaces that need no privilege.

    the host ── pasta ── node ─┬─ resolver   Unbound
                               ├─ gateway    HAProxy, behind its firewall
                               └─ executor   the command, behind its firewall

The node's firewall does what the NetworkPolicy does in a cluster. All four belong to one user namespace. The command
runs in another below it, and so has no right over any of them.

Invariant: every firewall is loaded before the uplink exists, and stays whatever process dies.
"""
