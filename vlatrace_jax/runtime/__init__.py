"""Calls a policy in batches, and rolls out episodes with it."""
