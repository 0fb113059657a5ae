"""What the guard would do to a namespace, found out before there is one.

Invariants: no pod is restarted or given a privilege, and nothing that was found is dialled or looked up.
"""
