"""Hides the target, the robot or the background, and reports success rates.

By default it runs the baseline and the paper's 14 settings: its Table 4.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, output_dir="runs/mask")
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  return sweeping.run("mask", values)


COMMAND = command.Command("mask", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
