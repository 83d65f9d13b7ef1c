"""Ranks knockouts by how far they move the actions, without a simulator."""
