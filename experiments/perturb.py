"""Perturbs the scene, the images or the words, and reports success by severity.

By default it runs the baseline, and nine perturbations at three severities.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping

_FLAGS = {
  "perturbations": command.Flag(
    list,
    "Any of camera, light, colour, start_pose, objects, distractors, noise, "
    "blur and paraphrase. By default all; with --data, the last three. In "
    "--conditions, write one as camera=0.5, and join it to others with +.",
  ),
  "severities": command.Flag(
    list, "Numbers from 0 to 1. By default 0.25,0.5,1."
  ),
}


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, output_dir="runs/perturb")
  command.define(values, _FLAGS)
  data_flags.define(values)


def _main(values: flags.FlagValues) -> int:
  return sweeping.run("perturb", values)


COMMAND = command.Command("perturb", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
