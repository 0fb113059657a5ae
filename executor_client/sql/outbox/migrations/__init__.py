"""The outbox's revisions. They are versioned apart, so that a release without an outbox still opens its own table."""
