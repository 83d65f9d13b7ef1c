"""Activation patching: which sites carry the difference between conditions."""
