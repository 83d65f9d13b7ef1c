"""Checks devices, a rendered frame and LIBERO's files, and names each fix."""

import sys
import textwrap

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags


def _define(values: flags.FlagValues) -> None:
  common_flags.define_roots(values)
  flags.DEFINE_string(
    "frame",
    None,
    "A PNG file to save the rendered frame as.",
    flag_values=values,
  )


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax.experiments import checkup

  problems = 0
  for finding in checkup.examine(
    values.libero_root, values.robosuite_root, values.frame
  ):
    problems += not finding.ok
    first, _, rest = finding.text.partition("\n")
    print(f"{'ok' if finding.ok else 'PROBLEM':<8}{finding.subject}: {first}")
    if rest:
      print(textwrap.indent(rest, " " * 8))
  print(f"\nProblems: {problems}." if problems else "\nReady.")
  return 1 if problems else 0


COMMAND = command.Command("doctor", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
