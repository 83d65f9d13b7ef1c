"""Records the starts that the original LIBERO reaches after its warm-up.

Starts for the four ten-task suites at seeds 0 and 7 are shipped. Others take
about a minute a task to record, and a rerun skips the tasks that are done.
"""

import sys
from typing import cast

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags


def _define(values: flags.FlagValues) -> None:
  common_flags.define_suites(values, tabletop=False)
  common_flags.define_original(values)
  flags.DEFINE_integer(
    "trials",
    None,
    "Starts for each task. By default all 50.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "output_dir",
    None,
    "Where to record. By default in the cache, where sweeps look.",
    flag_values=values,
  )


def _main(values: flags.FlagValues) -> int:
  command.require(values, "suite")
  tasks = common_flags.tasks(values)

  from vlatrace_jax import env
  from vlatrace_jax.envs.libero import catalog
  from vlatrace_jax.envs.libero import settling
  from vlatrace_jax.envs.libero import suite as suite_lib

  for name in values.suite:
    if name not in catalog.ALL_SUITES:
      raise errors.unknown("suite", name, catalog.ALL_SUITES)
  suites = cast(
    list[suite_lib.Suite], common_flags.load_suites(values, values.suite)
  )
  # Check every suite's tasks before the first is recorded.
  chosen_tasks = [env.choose_tasks(suite, tasks) for suite in suites]
  for suite, chosen in zip(suites, chosen_tasks, strict=True):
    settling.record(
      suite,
      tasks=chosen,
      trials=values.trials,
      output_dir=values.output_dir,
      original_python=values.original_python,
    )
  where = f" --starts_dir={values.output_dir}" if values.output_dir else ""
  print(f"Done. Sweep with --env_seed={values.env_seed}{where}")
  return 0


COMMAND = command.Command("settle", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
