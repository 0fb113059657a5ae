"""What differs for a2a-sdk 1.x. Start with `guard`."""
