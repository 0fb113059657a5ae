"""Programs that run inside pods and servers. Their text goes into a ConfigMap, so they import nothing of ours."""
