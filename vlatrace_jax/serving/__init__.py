"""Serves a policy, with its interventions, to simulators elsewhere."""

from vlatrace_jax import lazy

lazy.attach(__name__)
