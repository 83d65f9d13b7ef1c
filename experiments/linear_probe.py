"""Reads what the simulator knows out of a policy's hidden states.

It rolls out baseline episodes once, and fits a linear read-out at every layer
for the target's position and identity, the hand's pose, whether it holds
something, and whether the episode will fail. Each is scored on episodes that it
has not seen, beside two controls. Its direction is saved for `steer`.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping

_FLAGS = {
  "variables": command.Flag(
    list,
    "Any of target_position, target_identity, hand_position, hand_orientation, "
    "holding and failure. By default all.",
  ),
  "sites": command.Flag(
    list,
    "Where states are read: prefix. or action., then resid_pre, resid_post, "
    "mlp_out or mlp_hidden.",
    default="prefix.resid_pre,action.resid_pre",
  ),
  "roles": command.Flag(
    list,
    "The prefix's tokens that are averaged, one role or group at a time. At an "
    "action site, the action tokens are.",
    default="image,instruction",
  ),
  "split": command.Flag(
    str, "What is held out whole: episode or task.", default="episode"
  ),
  "frames": command.Flag(
    int, "The most observations of one episode.", default=10
  ),
  "other_checkpoints": command.Flag(
    list,
    "More checkpoints to read on the same frames, or none. By default a "
    "built-in model's c1.",
  ),
}


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values,
    without=(*sweeping.ROLLOUT_FLAGS, "conditions", "windows", "heads"),
    output_dir="runs/linear_probe",
  )
  command.define(values, _FLAGS)
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  return sweeping.run("linear_probe", values)


COMMAND = command.Command("linear_probe", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
