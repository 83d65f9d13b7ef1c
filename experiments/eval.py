"""Measures success with no intervention, by task, and says how episodes fail.

Given a training run as --checkpoint, it evaluates each saved step into a folder
of its own, and plots success against the step.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping

_OF_INTERVENTIONS = (
  "conditions",
  "windows",
  "heads",
  "controls",
  "edits",
  "guide_checkpoint",
  "stop_early",
)


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, without=_OF_INTERVENTIONS, output_dir="runs/eval")


def _main(values: flags.FlagValues) -> int:
  study = sweeping.read_study(values)

  from vlatrace_jax.probes import training_curve
  from vlatrace_jax.system import compilation

  steps = training_curve.steps_of(values.checkpoint)
  if not steps:
    return sweeping.run("eval", values)
  if values.dry_run:
    print(f"There are {len(steps)} steps. This is for the last of them.")
    last = training_curve.study_of_step(study, steps, max(steps))
    return sweeping.run_probe(last, sweeping.read_probe("eval", values))
  compilation.keep_programs()
  content = training_curve.run(study, steps)
  command.print_table(content.tables["steps"].rows)
  sweeping.print_ending(study.folder, [*content.findings, *content.notes])
  return 0


COMMAND = command.Command("eval", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
