"""The LIBERO benchmark, built from its own files without robosuite."""

from vlatrace_jax import lazy

lazy.attach(__name__)
