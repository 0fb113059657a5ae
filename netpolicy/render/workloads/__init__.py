"""Guarding other people's manifests."""
