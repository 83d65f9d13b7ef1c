"""Trains the small models on the tabletop."""
