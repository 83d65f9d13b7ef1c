"""Trains the small models on the tabletop."""

from vlatrace_jax import lazy

lazy.attach(__name__)
