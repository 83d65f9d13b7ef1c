"""Ranks every window and head by how far its knockout moves the actions.

It rolls out a few baseline episodes once, and needs no simulator after that.
The results are open-loop, not success rates: `vlatrace knockout
--ranking=FOLDER` spends rollouts on the top of the ranking.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping

_FLAGS = {
  "heads": command.Flag(
    list,
    "all for every head at once, and heads to try one at a time. By default "
    "all, and each head of each single layer.",
  ),
  "methods": command.Flag(
    list,
    "exact runs each knockout; gradient estimates all of them in one backward "
    "pass. The first one ranks.",
    default="exact,gradient",
  ),
  "frames": command.Flag(int, "Observations of each episode.", default=5),
}


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values,
    without=(*sweeping.ROLLOUT_FLAGS, "heads"),
    conditions="gen_no_image,gen_no_text",
    windows="1,3",
    trials=2,
    output_dir="runs/screen",
  )
  command.define(values, _FLAGS)
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  has_data = data_flags.has_data(values, "screen")
  probe = sweeping.read_probe("screen", values, each_head=values.heads is None)
  if has_data:
    return sweeping.run_on_data(values, {"screen": probe}, ["screen"])
  return sweeping.run_probe(sweeping.read_study(values), probe)


COMMAND = command.Command("screen", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
