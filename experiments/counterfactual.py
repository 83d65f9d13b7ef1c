"""Gives a familiar scene another instruction: LIBERO-CF's test.

It reports how often the policy touches and completes the instructed object and
the trained one, with vision-only and language-only controls, and with guidance.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping

CONTROLS = ("baseline", "vision_only", "language_only")
TABLETOP = ("tabletop_cf",)
HEADLINE = tuple(
  f"libero_cf_{it}" for it in ("spatial", "object", "long", "ood")
)


def define_guidance(values: flags.FlagValues) -> None:
  """Adds the weights to sweep."""
  flags.DEFINE_list(
    "guidance",
    None,
    "Weights of Counterfactual Action Guidance to add as conditions, such as "
    "1.5,2. It is training-free unless there is a --guide_checkpoint.",
    flag_values=values,
  )


def guided(values: flags.FlagValues) -> list[str]:
  """Returns a label for each weight."""
  word = "guidance_va" if values.guide_checkpoint else "guidance"
  return [f"{word}={weight}" for weight in values.guidance or ()]


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values,
    conditions=",".join(CONTROLS),
    trials=50,
    output_dir="runs/counterfactual",
  )
  define_guidance(values)


def _main(values: flags.FlagValues) -> int:
  names = sweeping.suite_names(values, TABLETOP, HEADLINE)
  results = sweeping.run(values, names, values.conditions + guided(values))
  shown = "counterfactual" if "counterfactual" in results.shown else "controls"
  return sweeping.finish(results, shown)


COMMAND = command.Command("counterfactual", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
