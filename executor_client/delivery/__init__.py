"""From a published event to its attempts. `queue` is the model, `store` keeps it, and `worker` is the loop."""
