"""Simulated worlds. Importing this package loads no simulator."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from vlatrace_jax.envs.libero import suite as libero_suite
  from vlatrace_jax.envs.tabletop import suite as tabletop_suite
  from vlatrace_jax.system import files

__all__ = ["load"]


def load(
  suite: str,
  env_seed: int = 7,
  *,
  libero_root: files.PathLike | None = None,
  robosuite_root: files.PathLike | None = None,
  starts_dir: files.PathLike | None = None,
) -> libero_suite.Suite | tabletop_suite.Suite:
  """Opens a suite of tasks.

  Instructions and shipped starts are available without LIBERO's files.

  Args:
    suite: `libero_spatial`, `libero_object`, `libero_goal`, `libero_10` or
      `libero_90`; or `tabletop_spatial`, `tabletop_object`, `tabletop_goal`,
      `tabletop_long` or `tabletop_unseen`, which need no files.
    env_seed: Which set of starts. In LIBERO, the original's sequence of fixture
      poses for that seed.
    libero_root: A LIBERO checkout. By default `LIBERO_ROOT`, then the cache.
    robosuite_root: The `robosuite` package folder. By default `ROBOSUITE_ROOT`,
      then the cache.
    starts_dir: Where `vlatrace settle` put its recordings. By default the
      shipped starts are used, then those in the cache.

  Returns:
    The suite, with `.tasks[i].instruction` and `.start(task, trial).qpos`.
  """
  from vlatrace_jax import errors
  from vlatrace_jax.envs.libero import catalog as libero_catalog
  from vlatrace_jax.envs.tabletop import catalog as tabletop_catalog

  if suite in tabletop_catalog.SUITES:
    from vlatrace_jax.envs.tabletop import suite as tabletop_suite

    return tabletop_suite.Suite(suite, env_seed)
  if suite not in libero_catalog.MAX_STEPS:
    known = [*libero_catalog.MAX_STEPS, *tabletop_catalog.SUITES]
    raise errors.unknown("suite", suite, known)
  from vlatrace_jax.envs.libero import suite as libero_suite

  return libero_suite.Suite(
    suite,
    env_seed,
    libero_root=libero_root,
    robosuite_root=robosuite_root,
    starts_dir=starts_dir,
  )
