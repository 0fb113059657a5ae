"""A package, so that its API server stops before other tests need the ports."""
