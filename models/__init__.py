"""Flax ports of the policies, and readers for their checkpoints."""
