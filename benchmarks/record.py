"""What a receiver makes of the requests for one task."""

import json
import time
from dataclasses import dataclass, field


@dataclass
class Record:
    requests: int = 0
    bytes: int = 0
    chunks: list = field(default_factory=list)
    """Their numbers, in the artifact as the receiver now has it."""
    single_chunks: int = 0
    """How many came in a request of their own."""
    delays: list = field(default_factory=list)
    """From the making of each chunk to the answer to the request that first brought it."""
    ended_at: float | None = None

    def apply(self, body):
        self.requests, self.bytes, now = self.requests + 1, self.bytes + len(body), time.monotonic()
        event = json.loads(body)
        event = event if "kind" in event else next(iter(event.values()))
        if artifacts := [event["artifact"]] if "artifact" in event else event.get("artifacts"):
            parts = [part["text"].split(" ", 2) for part in artifacts[0]["parts"]]
            self.single_chunks += "artifact" in event and len(parts) == 1
            self.delays += [now - float(made_at) for number, made_at, _ in parts if int(number) >= len(self.chunks)]
            self.chunks = (self.chunks if event.get("append") else []) + [int(number) for number, *_ in parts]
        if "completed" in event.get("status", {}).get("state", "").lower():
            self.ended_at = now
