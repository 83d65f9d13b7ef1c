"""Ranks every window and head by how far its knockout moves the actions.

It plays a few baseline episodes once, and needs no simulator after that. The
results are open-loop, not success rates: `vlatrace knockout --ranking=FOLDER`
spends rollouts on the top of the ranking.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping

_SHOWN = 15


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values,
    without=(
      "videos",
      "edits",
      "guide_checkpoint",
      "labels",
      "heads",
      "shard",
      "renderer",
    ),
    conditions="gen_no_image,gen_no_text",
    windows="1,3",
    trials=2,
    output_dir="runs/screen",
  )
  lists = [
    (
      *("heads", None),
      "all for every head at once, and heads to try one at a time. By default "
      "all, and each head of each single layer.",
    ),
    (
      *("methods", "exact,gradient"),
      "exact runs each knockout; gradient estimates all of them in one "
      "backward pass. The first one ranks.",
    ),
  ]
  for name, default, text in lists:
    flags.DEFINE_list(name, default, text, flag_values=values)
  flags.DEFINE_integer(
    "frames", 5, "Observations of each episode.", flag_values=values
  )


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax.probes.screening import screen
  from vlatrace_jax.probes.screening import sections
  from vlatrace_jax.report import page
  from vlatrace_jax.system import files

  names = sweeping.suite_names(values, small=["tabletop_goal"])
  if len(set(names)) > 1:
    raise errors.UserError("A screen takes one --suite. Give each its own.")
  screen.check(values.conditions, values.methods, values.frames)
  policy, (suite,) = sweeping.load(values, names, values.conditions, False)
  given = sweeping.arguments(values)
  del given["flags"]
  given |= {it: values[it].value for it in ("conditions", "methods", "frames")}
  ranking = screen.run(policy, suite, **given)
  command.print_table(sections.rows(ranking)[: 1 + _SHOWN])
  report = files.user_path("--output_dir", values.output_dir) / page.NAME
  print("", sections.NOTE, f"Report: {report}", sep="\n")
  return 0


COMMAND = command.Command("screen", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
