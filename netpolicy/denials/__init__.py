"""What the guard has denied lately, read from the servers' logs, the client's log and the pods' counters.

Nothing here changes the cluster. Whatever a pod sends or writes is data, and may be false or hostile.
"""
