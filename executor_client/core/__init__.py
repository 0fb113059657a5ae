"""Every control on a callback. `registry` admits one, and `attempt` makes one request to it."""
