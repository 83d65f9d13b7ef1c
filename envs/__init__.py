"""Simulated worlds. Importing this package loads no simulator."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from vlatrace_jax.envs.libero import suite as libero_suite
  from vlatrace_jax.system import files

__all__ = ["load"]


def load(
  suite: str,
  env_seed: int = 7,
  *,
  libero_root: files.PathLike | None = None,
  robosuite_root: files.PathLike | None = None,
  starts_dir: files.PathLike | None = None,
) -> libero_suite.Suite:
  """Opens a suite of tasks.

  Instructions and shipped starts are available without LIBERO's files.

  Args:
    suite: `libero_spatial`, `libero_object`, `libero_goal`, `libero_10` or
      `libero_90`.
    env_seed: Which of the original's sequences of fixture poses to start from.
    libero_root: A LIBERO checkout. By default `LIBERO_ROOT`, then the cache.
    robosuite_root: The `robosuite` package folder. By default `ROBOSUITE_ROOT`,
      then the cache.
    starts_dir: Where `vlatrace settle` put its recordings. By default the
      shipped starts are used, then those in the cache.

  Returns:
    The suite, with `.tasks[i].instruction` and `.start(task, trial).qpos`.
  """
  from vlatrace_jax.envs.libero import suite as libero_suite

  return libero_suite.Suite(
    suite,
    env_seed,
    libero_root=libero_root,
    robosuite_root=robosuite_root,
    starts_dir=starts_dir,
  )
