"""From an event to its attempts. `queue` and `delivery` are the model, `store` keeps it, and `worker` is the loop."""
