"""`--data`: a recorded dataset in place of a suite, for open-loop probes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.models import registry

if TYPE_CHECKING:
  from vlatrace_jax.probes.recordings import sample

_FLAGS = {
  "data": command.Flag(
    str,
    "A LeRobot dataset's folder or hub id, in place of --suite. The results "
    "are then open-loop: how far the actions move, and how their error "
    "changes.",
  ),
  "data_cameras": command.Flag(
    list,
    "The dataset's camera for each of the policy's, in the policy's order. By "
    "default they go by name, and by the checkpoint's rename map.",
  ),
  "sample_count": command.Flag(int, "Frames of --data. By default 64."),
}
# The flags that keep their meaning on a dataset. Any other is refused.
_OF_EVERY_COMMAND = (
  *_FLAGS,
  "checkpoint",
  "seed",
  "policy_batch_size",
  "output_dir",
)
_OF_KNOCKOUTS = ("conditions", "windows", "heads")
_OF_ATTENTION = ("layers", "attention_heads", "denoising_steps")
_OF_CKA = ("stages", "earlier_checkpoint", "samples")
_OF_COMMAND = {
  "screen": _OF_KNOCKOUTS,
  "localize": _OF_ATTENTION,
  "edit": ("edits",),
  "perturb": ("perturbations", "severities"),
  "patch": ("conditions", "sites", "roles", "each_head"),
  "linear_probe": ("sites", "roles", "split"),
  "trace": (
    "probes",
    "edits",
    "prefill_directions",
    *_OF_KNOCKOUTS,
    *_OF_ATTENTION,
    *_OF_CKA,
  ),
}


def define(values: flags.FlagValues) -> None:
  """Adds those of the flags that a command lacks."""
  command.define(
    values, {name: flag for name, flag in _FLAGS.items() if name not in values}
  )


def has_data(values: flags.FlagValues, command_name: str) -> bool:
  """Returns whether --data is given, and refuses flags that would be moot."""
  typed = command.typed(values)
  if "data" not in typed:
    moot = ["data_cameras"]
    if command_name != "trace":  # Whose CKA has samples too.
      moot.append("sample_count")
    for name in typed.keys() & moot:
      raise errors.UserError(f"--{name} needs --data.")
    return False
  allowed = {
    *_OF_EVERY_COMMAND,
    *_OF_COMMAND.get(command_name, ()),
    *(option.name for option in registry.all_options()),
  }
  for name in sorted(typed.keys() - allowed):
    raise errors.UserError(
      f"--{name} has no meaning for `vlatrace {command_name}` on a recorded "
      "dataset. Leave it out, or leave out --data."
    )
  return True


def read_source(values: flags.FlagValues) -> sample.Source:
  """Returns the frames that the flags ask for."""
  from vlatrace_jax.probes.recordings import sample

  return sample.Source(values.data, values.data_cameras, values.sample_count)
