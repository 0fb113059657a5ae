"""The Kubernetes objects of a guard."""
