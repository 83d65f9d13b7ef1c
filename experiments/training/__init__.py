"""Trains the small models, on the tabletop or in LIBERO."""

from vlatrace_jax import lazy

lazy.attach(__name__)
