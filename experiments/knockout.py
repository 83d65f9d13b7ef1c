"""Sweeps attention knockouts, and reports success rates with intervals.

Run the same command again to resume it, or with more trials, tasks, suites,
conditions or windows to add to its folder.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values, conditions=sweeping.TABLE_2, output_dir="runs/knockout"
  )
  flags.DEFINE_string(
    "ranking",
    None,
    "A folder of `vlatrace screen`. The baseline and the top of its ranking "
    "are then the conditions.",
    flag_values=values,
  )
  flags.DEFINE_integer("top", 10, "How many of those.", flag_values=values)


def _main(values: flags.FlagValues) -> int:
  conditions, typed = values.conditions, command.typed(values)
  if values.ranking:
    from vlatrace_jax.probes.screening import screen

    extra = typed.get("conditions", [])
    conditions = ["baseline", *screen.top(values.ranking, values.top), *extra]
  elif "top" in typed:
    raise errors.UserError("--top needs --ranking.")
  results = sweeping.run(values, sweeping.suite_names(values), conditions)
  return sweeping.finish(results, "knockouts", "windows", "masks", "controls")


COMMAND = command.Command("knockout", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
