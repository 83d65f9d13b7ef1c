"""Maps which layers, tokens and heads carry a difference in the actions.

It runs frames of a few baseline episodes under one condition, with the
activations at one place taken from another, and then rolls out the strongest
places. With no flags it asks where pi05-tiny carries the instruction.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping

_FLAGS = {
  "conditions": command.Flag(
    list,
    "The condition that is run, and the donor that activations come from, such "
    "as edit=ID, target_black or gen_no_image.",
    default="baseline,next_instruction",
  ),
  "sites": command.Flag(
    list,
    "Those to patch at each layer: prefix. or action., then resid_pre, "
    "attention, head_out, mlp_hidden, mlp_out or resid_post.",
    default="prefix.resid_pre,action.head_out",
  ),
  "roles": command.Flag(
    list,
    "The prefix's tokens, one role or group at a time. By default those of "
    "image, instruction, structure and proprio that the model has.",
  ),
  "each_head": command.Flag(
    bool, "Also patch a site that has heads one head at a time.", default=True
  ),
  "frames": command.Flag(int, "Observations of each episode.", default=3),
  "confirm": command.Flag(
    int, "How many of each site's strongest places to roll out.", default=2
  ),
}


def _define(values: flags.FlagValues) -> None:
  without = {*sweeping.ROLLOUT_FLAGS, "conditions", "windows", "heads"} - {
    "edits"
  }
  sweeping.define(values, sorted(without), trials=4, output_dir="runs/patch")
  command.define(values, _FLAGS)
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  has_data = data_flags.has_data(values, "patch")
  probe = sweeping.read_probe(
    "patch", values, compared=values.conditions, episode_frames=values.frames
  )
  if has_data:
    return sweeping.run_on_data(values, {"patch": probe}, ["patch"])
  return sweeping.run_probe(sweeping.read_study(values), probe)


COMMAND = command.Command("patch", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
