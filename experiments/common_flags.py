"""Flags that several commands take, and what they open."""

from __future__ import annotations

from collections.abc import Sequence
import re
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.models import family
from vlatrace_jax.models import registry
from vlatrace_jax.system import limits

if TYPE_CHECKING:
  from vlatrace_jax import env
  from vlatrace_jax import policy

_CHECKPOINT = family.Option(
  "checkpoint",
  str,
  "pi05-tiny (the default) or openvla-tiny, perhaps with a stage as in "
  "pi05-tiny/c1; a released model such as pi05-libero or openvla-libero; a "
  "folder, a Hugging Face id or a gs:// address. {suite} in it stands for each "
  "suite. Or module:factory, for a policy of your own.",
)

# Where the suites that fork LIBERO are.
FORK_ROOTS = {
  "libero_cf_root": command.Flag(
    str, "A LIBERO-CF checkout. By default $LIBERO_CF_ROOT, then --libero_root."
  ),
  "libero_pro_root": command.Flag(
    str, "A copy of LIBERO-PRO. By default $LIBERO_PRO_ROOT."
  ),
  "libero_plus_root": command.Flag(
    str, "A copy of LIBERO-Plus. By default $LIBERO_PLUS_ROOT."
  ),
}
_PLUS_FLAGS = {
  "plus_categories": command.Flag(
    list,
    "Of LIBERO-Plus's variants, run only some of camera, robot, language, "
    "light, background, noise and layout.",
  ),
  "plus_sample": command.Flag(
    int, "Run only so many variants of each of those categories."
  ),
  "plus_seed": command.Flag(int, "Decides which variants. By default 0."),
}
_PROMPTS = command.Flag(
  str,
  "For LIBERO-PRO and LIBERO-Plus: intended (the default), or published for "
  "the faulty prompts that their own code gives.",
)
_PRO, _PLUS = "libero_pro_", "libero_plus_"


def define_policy(
  values: flags.FlagValues, names: Sequence[str] | None = None
) -> None:
  """Adds the arguments of `models.load`, or those of them that are named."""
  for option in (_CHECKPOINT, *registry.all_options()):
    if names is None or option.name in names:
      flag = command.Flag(option.kind, option.help)
      command.define(values, {option.name: flag})


def policy_options(values: flags.FlagValues) -> dict[str, Any]:
  """Returns the options of `models.load` that were given."""
  return {
    option.name: values[option.name].value
    for option in registry.all_options()
    if values[option.name].value is not None
  }


def load_policy(values: flags.FlagValues, **defaults: object) -> policy.Policy:
  """Opens the checkpoint, with `defaults` for missing flags."""
  from vlatrace_jax.runs import opening

  options = policy_options(values)
  return opening.open_checkpoint(values.checkpoint, options, defaults)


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
    "; tabletop_spatial, tabletop_object, tabletop_goal, tabletop_long, "
    "tabletop_unseen, tabletop_cf; a .bddl file or a folder of them; or "
    "module:factory, for a suite of your own. A small model has a default"
  )
  flags.DEFINE_list(
    "suite",
    None,
    "Any of libero_spatial, libero_object, libero_goal, libero_10, libero_90, "
    "libero_cf_spatial, libero_cf_spatial_focused, libero_cf_object, "
    "libero_cf_long, libero_cf_ood; libero_plus_ and spatial, object, goal or "
    "10; libero_pro_ and one of those four, then _lan, _swap, _task or _object"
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
  command.define(values, FORK_ROOTS | _PLUS_FLAGS | {"prompts": _PROMPTS})
  define_roots(values)


def suite_options(values: flags.FlagValues) -> dict[str, Any]:
  """Returns the options of `envs.load` that were given."""
  given = values.flag_values_dict()
  names = ["libero_root", "robosuite_root", "starts_dir", "prompts"]
  names += [*FORK_ROOTS, *_PLUS_FLAGS]
  options = {name: given[name] for name in names if given.get(name) is not None}
  suites = given.get("suite") or ()
  if "prompts" in options and not any(
    suite.startswith((_PRO, _PLUS)) for suite in suites
  ):
    raise errors.UserError(
      "--prompts is for the suites of LIBERO-PRO and LIBERO-Plus. Leave it out."
    )
  for name in sorted(options.keys() & _PLUS_FLAGS.keys()):
    if not has_plus_suite(values):
      raise errors.UserError(
        f"--{name} needs a suite of LIBERO-Plus, such as --suite={_PLUS}goal."
      )
    if given.get("tasks") is not None:
      raise errors.UserError(f"--tasks replaces --{name}. Leave one out.")
  return options


def has_plus_suite(values: flags.FlagValues) -> bool:
  """Returns whether `--suite` names any of LIBERO-Plus's."""
  return any(suite.startswith(_PLUS) for suite in values.suite or ())


def load_suites(
  values: flags.FlagValues, names: Sequence[str]
) -> list[env.Suite]:
  """Opens each named suite once."""
  from vlatrace_jax.runs import opening

  options = suite_options(values)
  return opening.open_named_suites(names, values.env_seed, options)


def tasks(values: flags.FlagValues) -> list[int] | None:
  """Reads `--tasks`."""
  return numbers(values, "tasks")


def numbers(values: flags.FlagValues, flag: str) -> list[int] | None:
  """Reads a list such as `0,2,5-7`."""
  if values[flag].value is None:
    return None
  chosen: list[int] = []
  for text in values[flag].value or ():
    match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text, re.ASCII)
    span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
    if not span:
      raise errors.UserError(
        f"Unknown {flag[:-1].replace('_', ' ')} {text!r} in --{flag}. Use "
        "numbers from 0, such as 0,2,5-7."
      )
    if len(chosen) + len(span) > limits.MOST_NUMBERS:
      raise errors.UserError(
        f"--{flag} lists more than {limits.MOST_NUMBERS:,} numbers. Leave it "
        "out to take all."
      )
    chosen += span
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
