"""From a published event to its attempts: the outbox, memory, slots and retries. Start with `dispatcher`."""
