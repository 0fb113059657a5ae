"""What a guarded pod must have, and what it may not."""
