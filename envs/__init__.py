"""Simulated environments. Importing this package loads no simulator."""

from __future__ import annotations

from collections.abc import Sequence
import os
from typing import TYPE_CHECKING, Any

from vlatrace_jax import lazy

if TYPE_CHECKING:
  from vlatrace_jax.envs.libero import suite as libero_suite
  from vlatrace_jax.envs.tabletop import suite as tabletop_suite
  from vlatrace_jax.system import files

__all__ = ["load"]

lazy.attach(__name__)


def load(
  suite: files.PathLike,
  env_seed: int | None = None,
  *,
  libero_root: files.PathLike | None = None,
  robosuite_root: files.PathLike | None = None,
  starts_dir: files.PathLike | None = None,
  libero_cf_root: files.PathLike | None = None,
  libero_pro_root: files.PathLike | None = None,
  libero_plus_root: files.PathLike | None = None,
  prompts: str | None = None,
  plus_categories: Sequence[str] | None = None,
  plus_sample: int | None = None,
  plus_seed: int | None = None,
) -> libero_suite.Suite | tabletop_suite.Suite:
  """Opens a suite of tasks.

  Instructions and shipped starts are available without LIBERO's files.

  Args:
    suite: `libero_spatial`, `libero_object`, `libero_goal`, `libero_10` or
      `libero_90`; or `tabletop_spatial`, `tabletop_object`, `tabletop_goal`,
      `tabletop_long`, `tabletop_unseen` or `tabletop_cf`, which need no files;
      or `libero_cf_` and `spatial`, `spatial_focused`, `object`, `long` or
      `ood`; or one of LIBERO-PRO's, such as `libero_pro_goal_swap`, or of
      LIBERO-Plus's, such as `libero_plus_goal`; or the path of a BDDL file, or
      of a folder of them; or
      `module:factory`, for a suite of your own. The factory is called with the
      other arguments that are given, and must have a parameter for each.
    env_seed: Which set of starts; by default 7. In LIBERO, the original's
      sequence of fixture poses for that seed.
    libero_root: A LIBERO checkout. By default `LIBERO_ROOT`, then the cache.
    robosuite_root: The `robosuite` package folder. By default `ROBOSUITE_ROOT`,
      then the cache.
    starts_dir: Where `vlatrace settle` put its recordings. By default the
      shipped starts are used, then those in the cache.
    libero_cf_root: A LIBERO-CF checkout. By default `LIBERO_CF_ROOT`, then
      the LIBERO checkout.
    libero_pro_root: A copy of LIBERO-PRO. By default `LIBERO_PRO_ROOT`.
    libero_plus_root: A copy of LIBERO-Plus. By default `LIBERO_PLUS_ROOT`.
    prompts: For those two, `intended` (the default), or `published` for the
      prompts that their own code gives.
    plus_categories: Which of LIBERO-Plus's to run. By default all.
    plus_sample: How many variants of each category. By default all.
    plus_seed: Decides which variants those are. By default 0.

  Returns:
    The suite, with `.tasks[i].instruction` and `.start(task, trial).qpos`.
  """
  given = {name: value for name, value in locals().items() if value is not None}
  from vlatrace_jax import errors
  from vlatrace_jax.envs.libero import catalog as libero_catalog
  from vlatrace_jax.envs.tabletop import catalog as tabletop_catalog
  from vlatrace_jax.plugins import factories
  from vlatrace_jax.system import files

  name = os.fspath(given.pop("suite"))
  if factories.is_factory(suite):
    from vlatrace_jax.plugins import suites

    return suites.complete(factories.call("--suite", name, given), name, given)
  env_seed = 7 if env_seed is None else env_seed
  if name in tabletop_catalog.SUITES:
    from vlatrace_jax.envs.tabletop import suite as tabletop_suite

    return tabletop_suite.Suite(name, env_seed)
  known = libero_catalog.ALL_SUITES
  if name not in known and not os.path.exists(os.path.expanduser(name)):
    unknown = errors.unknown("suite", name, [*known, *tabletop_catalog.SUITES])
    raise errors.UserError(
      f"{unknown} Or name a .bddl file that exists, or a module:factory."
    )
  from vlatrace_jax.envs.libero import file_suites
  from vlatrace_jax.envs.libero import suite as libero_suite

  places: dict[str, Any] = {
    "libero_root": libero_root,
    "robosuite_root": robosuite_root,
    "starts_dir": starts_dir,
  }
  if name in libero_catalog.MAX_STEPS:
    return libero_suite.Suite(name, env_seed, **places)
  prompts = "intended" if prompts is None else prompts
  if name in libero_catalog.PRO:
    from vlatrace_jax.envs.libero import pro

    return pro.Suite(name, env_seed, libero_pro_root, prompts, **places)
  if name in libero_catalog.PLUS:
    from vlatrace_jax.envs.libero.plus import suite as plus

    selection = plus.Selection(plus_categories, plus_sample, plus_seed or 0)
    return plus.Suite(
      name, env_seed, libero_plus_root, prompts, selection, **places
    )
  if name in known:
    return file_suites.Counterfactual(name, env_seed, libero_cf_root, **places)
  return file_suites.UserSuite(
    files.user_path("--suite", name), env_seed, **places
  )
