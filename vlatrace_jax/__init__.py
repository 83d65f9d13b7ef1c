"""Shows why a vision-language-action robot policy acts as it does."""

from vlatrace_jax import old_paths

__version__ = "0.1.0"

old_paths.install()
