"""Measures where the action queries look, against the simulator's masks.

It gives the paper's Tables 3 and 13 with chance levels, and attention views.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, conditions="baseline", output_dir="runs/localize")
  command.define(values, sweeping.LOCALIZE_FLAGS)
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  return sweeping.run("localize", values)


COMMAND = command.Command("localize", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
