"""Edits instructions or layouts, and scores both the old goal and the new.

By default it runs the paper's Table 5 on LIBERO-10, or for a small model seven
edits of the tabletop.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, output_dir="runs/edit")
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  return sweeping.run("edit", values)


COMMAND = command.Command("edit", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
