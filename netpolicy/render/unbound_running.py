"""The resolver's settings that no policy changes: its capacity, its patience with upstreams, and its log."""

RUNNING = ("incoming-num-tcp: 100", "outgoing-num-tcp: 100")
