# Rendered by a2a-callback-guard. Change the policy, not this file.
apiVersion: v1
kind: Namespace
metadata:
  name: agents-guard
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    pod-security.kubernetes.io/enforce: privileged
