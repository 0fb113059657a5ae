"""The I/O of an attempt: the lookup, the connection and HTTP. It judges nothing. Start with `network`."""
