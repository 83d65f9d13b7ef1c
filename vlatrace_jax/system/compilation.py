"""Keeps compiled programs between runs."""

import logging

import jax

from vlatrace_jax import errors
from vlatrace_jax.system import files


def keep_programs() -> None:
  """Turns on JAX's persistent cache, unless the user has placed it already."""
  if jax.config.values["jax_compilation_cache_dir"]:
    return
  folder = files.cache_dir() / "programs"
  try:
    files.make_folder("VLATRACE_CACHE", folder)
  except (errors.UserError, OSError) as error:
    logging.getLogger(__name__).warning("Programs will not be kept: %s", error)
    return
  jax.config.update("jax_compilation_cache_dir", str(folder))
  jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
