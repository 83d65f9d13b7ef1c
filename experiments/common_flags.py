"""Flags that several commands take, and what they open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
import re
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax.models import family
from vlatrace_jax.models import registry

if TYPE_CHECKING:
  from vlatrace_jax import env
  from vlatrace_jax import policy

_MOST_TASKS = 10_000
_CHECKPOINT = family.Option(
  "checkpoint",
  str,
  "pi05-tiny (the default) or openvla-tiny, perhaps with a stage as in "
  "pi05-tiny/c1; a released model such as pi05-libero or openvla-libero; a "
  "folder, a Hugging Face id or a gs:// address. {suite} in it stands for each "
  "suite. Or module:factory, for a policy of your own.",
)
_DEFINERS: Mapping[type, Any] = {
  str: flags.DEFINE_string,
  int: flags.DEFINE_integer,
  bool: flags.DEFINE_boolean,
}


def define_policy(
  values: flags.FlagValues, names: Sequence[str] | None = None
) -> None:
  """Adds the arguments of `models.load`, or those of them that are named."""
  for option in (_CHECKPOINT, *registry.all_options()):
    if names is None or option.name in names:
      _DEFINERS[option.kind](option.name, None, option.help, flag_values=values)


def policy_options(
  values: flags.FlagValues, checkpoint: str | None, **defaults: object
) -> dict[str, Any]:
  """Returns a checkpoint's options, with `defaults` for missing flags."""
  from vlatrace_jax.plugins import factories

  given = {
    option.name: values[option.name].value
    for option in registry.all_options()
    if values[option.name].value is not None
  }
  if factories.is_factory((checkpoint or "").replace(family.SUITE, "_")):
    return given  # A factory is given only what was typed.
  return defaults | given


def load_policy(
  values: flags.FlagValues, other: str | None = None, **defaults: object
) -> policy.Policy:
  """Opens the checkpoint or an `other`, with `defaults` for missing flags."""
  checkpoint = other or values.checkpoint
  if checkpoint is None:
    checkpoint = models.DEFAULT
  return models.load(
    checkpoint, **policy_options(values, checkpoint, **defaults)
  )


def define_roots(values: flags.FlagValues) -> None:
  """Adds the places of LIBERO's files."""
  for name, what in [
    ("libero_root", "A LIBERO checkout"),
    ("robosuite_root", "The folder of the robosuite 1.4.1 package"),
  ]:
    text = f"{what}. By default ${name.upper()}, then the download cache."
    flags.DEFINE_string(name, None, text, flag_values=values)


def define_suites(values: flags.FlagValues, *, tabletop: bool = True) -> None:
  """Adds the choice of suites, tasks and starts."""
  others = (
    ", tabletop_spatial, tabletop_object, tabletop_goal, tabletop_long, "
    "tabletop_unseen, tabletop_cf; a .bddl file or a folder of them; or "
    "module:factory, for a suite of your own. A small model has a default"
  )
  flags.DEFINE_list(
    "suite",
    None,
    "Any of libero_spatial, libero_object, libero_goal, libero_10, libero_90, "
    "libero_cf_spatial, libero_cf_spatial_focused, libero_cf_object, "
    "libero_cf_long, libero_cf_ood"
    f"{others if tabletop else ''}.",
    flag_values=values,
  )
  flags.DEFINE_list(
    "tasks",
    None,
    "Task numbers in each suite, such as 0,2,5-7. By default all.",
    flag_values=values,
  )
  flags.DEFINE_integer(
    "env_seed",
    None if tabletop else 7,
    "Which set of starts. In LIBERO, the seed that they were recorded with."
    + (" By default 0 for OpenVLA and OFT, else 7." if tabletop else ""),
    flag_values=values,
  )
  flags.DEFINE_string(
    "libero_cf_root",
    None,
    "A LIBERO-CF checkout. By default $LIBERO_CF_ROOT, then --libero_root.",
    flag_values=values,
  )
  define_roots(values)


def load_suites(
  values: flags.FlagValues, names: Sequence[str], usual_env_seed: int = 7
) -> list[env.Suite]:
  """Opens each named suite once."""
  from vlatrace_jax.plugins import factories

  places = ("libero_root", "robosuite_root", "libero_cf_root", "starts_dir")
  given = {it: values[it].value for it in places if it in values}
  suites: list[env.Suite] = []
  for name in dict.fromkeys(names):
    if factories.is_factory(name):
      # Beside suites of ours, the places are meant for those.
      alone = all(map(factories.is_factory, names))
      suites.append(
        envs.load(name, values.env_seed, **(given if alone else {}))
      )
      continue
    # LIBERO-CF's evaluator has one seed for every family.
    usual = 7 if name.startswith("libero_cf_") else usual_env_seed
    seed = usual if values.env_seed is None else values.env_seed
    suites.append(envs.load(name, seed, **given))
  return suites


def tasks(values: flags.FlagValues) -> list[int] | None:
  """Reads `--tasks`."""
  return numbers(values, "tasks")


def numbers(values: flags.FlagValues, flag: str) -> list[int] | None:
  """Reads a list such as `0,2,5-7`."""
  if values[flag].value is None:
    return None
  chosen: list[int] = []
  for text in values[flag].value or ():
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text, re.ASCII)
    span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
    if not span:
      raise errors.UserError(
        f"Unknown {flag[:-1].replace('_', ' ')} {text!r} in --{flag}. Use "
        "numbers from 0, such as 0,2,5-7."
      )
    chosen += span[:_MOST_TASKS]
  return chosen


def define_original(values: flags.FlagValues) -> None:
  """Adds the choice of an interpreter for the original LIBERO."""
  flags.DEFINE_string(
    "original_python",
    None,
    "An interpreter that has the original LIBERO's dependencies. By default "
    "one is installed in the cache.",
    flag_values=values,
  )
