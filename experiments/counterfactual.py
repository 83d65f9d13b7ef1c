"""Gives a familiar scene another instruction: LIBERO-CF's test.

It reports how often the policy touches and completes the instructed object and
the trained one. By default it runs the baseline, vision_only and language_only.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, trials=50, output_dir="runs/counterfactual")
  command.define(values, sweeping.COUNTERFACTUAL_FLAGS)


def _main(values: flags.FlagValues) -> int:
  return sweeping.run("counterfactual", values)


COMMAND = command.Command("counterfactual", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
