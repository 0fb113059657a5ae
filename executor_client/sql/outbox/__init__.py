"""The events that callbacks are owed, in the database. Start with `outbox`."""
