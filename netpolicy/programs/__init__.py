"""Programs that run inside the servers. Their text goes into a server's config, so they import nothing of ours."""
