"""One thin absl binary for each command."""

from vlatrace_jax import lazy

lazy.attach(__name__)
