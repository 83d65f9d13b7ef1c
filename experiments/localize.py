"""Measures where the action queries look, against the simulator's masks.

It gives the paper's Tables 3 and 13 with chance levels, and attention views.
"""

from __future__ import annotations

from collections.abc import Sequence
import os
import sys
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax import models
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.experiments import sweeping

if TYPE_CHECKING:
  from vlatrace_jax import env
  from vlatrace_jax import sweep

_NONE = "none"


def define_attention(values: flags.FlagValues) -> None:
  """Adds the choice of what is recorded."""
  for name, what in [
    ("layers", "layers"),
    ("attention_heads", "heads"),
    ("denoising_steps", "denoising steps"),
  ]:
    text = f"The {what} that heatmaps average, such as 0,2,5-7. By default all."
    flags.DEFINE_list(name, None, text, flag_values=values)
  strings = [
    ("camera", "main", "The one that the report shows. All are scored."),
    (
      *("patch_rule", "area"),
      "How the report gives patches to objects: by area, or by one pixel as "
      "the authors' toolkit does. Both are scored.",
    ),
    (
      *("earlier_checkpoint", None),
      "One to show beside --checkpoint, such as C1, or none. By default a "
      "built-in model's c1.",
    ),
  ]
  for name, default, text in strings:
    flags.DEFINE_string(name, default, text, flag_values=values)
  flags.DEFINE_integer(
    "views", 1, "How many episodes get overlays.", flag_values=values
  )


def attention(values: flags.FlagValues) -> sweep.Attention:
  """Reads those flags."""
  from vlatrace_jax import sweep

  return sweep.Attention(
    layers=common_flags.numbers(values, "layers") or (),
    heads=common_flags.numbers(values, "attention_heads") or (),
    denoising_steps=common_flags.numbers(values, "denoising_steps") or (),
    camera=values.camera,
    patch_rule=values.patch_rule,
    views=values.views,
  )


def earlier_checkpoint(values: flags.FlagValues) -> str | None:
  """Returns what is shown beside the checkpoint, if anything is."""
  from vlatrace_jax.models.tiny import folder

  if values.earlier_checkpoint:
    given = values.earlier_checkpoint
    return None if given == _NONE else given
  name = (values.checkpoint or models.DEFAULT).removesuffix("/c2")
  return f"{name}/c1" if name in folder.BUILT_IN else None


def open_earlier(
  values: flags.FlagValues, policy: Any, suites: Sequence[env.Suite]
) -> Any:
  """Opens the checkpoint that is shown beside `policy`, or returns None."""
  from vlatrace_jax import sweep
  from vlatrace_jax.models import opening

  if not (checkpoint := earlier_checkpoint(values)):
    return None
  dtype = sweep.stored_settings(values.output_dir).get("dtype")
  return opening.open_earlier(
    checkpoint,
    common_flags.policy_options(values, checkpoint, dtype=dtype),
    fine_tuned=policy,
    suites=[suite.name for suite in suites],
  )


def run_earlier(
  values: flags.FlagValues,
  earlier: Any,
  suites: Sequence[env.Suite],
  given: dict[str, Any],
) -> None:
  """Records the same episodes of the earlier checkpoint, if there is one."""
  from vlatrace_jax import policy
  from vlatrace_jax import sweep
  from vlatrace_jax.probes import folders

  if earlier is not None:
    folder = os.path.join(values.output_dir, folders.EARLIER)
    own = {"output_dir": folder, "videos": 0, "report": False}
    sweep.run(earlier, suites, **dict[str, Any](given, **own))
    if not isinstance(earlier, policy.PerSuiteCheckpoint):
      earlier.release()


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, conditions="baseline", output_dir="runs/localize")
  define_attention(values)


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax import sweep

  names = sweeping.suite_names(values, ["tabletop_long"], ["libero_10"])
  policy, suites = sweeping.load(values, names, values.conditions)
  given = sweeping.arguments(values)
  given |= {"conditions": values.conditions, "attention": attention(values)}
  run_earlier(values, open_earlier(values, policy, suites), suites, given)
  results = sweep.run(policy, suites, **given)
  return sweeping.finish(results, f"localization_{suites[0].name}")


COMMAND = command.Command("localize", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
