"""What the guard has denied lately, read from the servers' logs, the client's log and the pods' firewalls.

Its one change to the cluster is to add a reader to a pod.
Whatever a pod sends or writes is data, and may be false or hostile.
"""
