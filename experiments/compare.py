"""Tests run folders of different checkpoints against each other.

Runs are paired where their starts are the same, and unpaired where not. It also
tests whether an intervention costs one model more than the other.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.system import files


def _define(values: flags.FlagValues) -> None:
  text = "Where to write. An earlier comparison there is replaced."
  command.define(
    values, {"output_dir": command.Flag(str, text, "runs/compare")}
  )


def _main(values: flags.FlagValues, *folders: str) -> int:
  if len(folders) < 2:
    raise errors.UserError(
      "Name two or more run folders: vlatrace compare runs/first runs/second"
    )
  from vlatrace_jax.probes import reporting
  from vlatrace_jax.report import page

  sources = [files.user_path("A folder", folder) for folder in folders]
  target = files.user_path("output_dir", values.output_dir)
  content = reporting.compare_runs(sources, target)
  print(
    *content.findings, *content.notes, f"Report: {target / page.NAME}", sep="\n"
  )
  return 0


COMMAND = command.Command("compare", __doc__, _define, _main, "RUN RUN...")

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
