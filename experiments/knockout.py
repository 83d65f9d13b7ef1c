"""Sweeps attention knockouts, and reports success rates with intervals.

By default it runs baseline, prefill, gen_no_text, gen_no_image,
prefill+gen_no_text and prefill+gen_no_image: the paper's Table 2.

Run the same command again to resume it, or with more tasks, suites, conditions
or windows to add to its folder. To add trials because of what the results show,
use --stop_early, whose tests allow that.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping

_FLAGS = {
  "ranking": command.Flag(
    str,
    "A folder of `vlatrace screen`. The baseline and the top of its ranking "
    "are then the conditions.",
  ),
  "top": command.Flag(int, "How many of those.", default=10),
}


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, output_dir="runs/knockout")
  command.define(values, _FLAGS)


def _main(values: flags.FlagValues) -> int:
  if not values.ranking:
    if values["top"].present:
      raise errors.UserError("--top needs --ranking.")
    return sweeping.run("knockout", values)

  from vlatrace_jax.probes.screening import screen

  top = screen.top(values.ranking, values.top)
  conditions = ["baseline", *top, *(values.conditions or ())]
  study = sweeping.read_study(values).replace(conditions=conditions)
  return sweeping.run_probe(study, sweeping.read_probe("knockout", values))


COMMAND = command.Command("knockout", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
