"""Trains a small π0.5 or OpenVLA, in the paper's three stages.

C0 learns captions, C1 learns actions, and C2 is fine-tuned. The defaults made
pi05-tiny on the tabletop, and --environment=libero made pi05-tiny-libero. Each
takes about an hour on one core. Run the same command again to resume it.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments.training import settings as settings_lib


def _define(values: flags.FlagValues) -> None:
  usual = settings_lib.Settings()
  steps = "; ".join(
    f"{','.join(map(str, by_stage.values()))} for {environment}"
    for environment, by_stage in settings_lib.STEPS.items()
  )
  episodes = ", ".join(
    f"{count} for {environment}"
    for environment, count in settings_lib.EPISODES.items()
  )
  for define, name, default, text in [
    (flags.DEFINE_string, "family", usual.family, "pi05 or openvla."),
    (
      flags.DEFINE_string,
      "environment",
      usual.environment,
      "tabletop, or libero, which needs LIBERO's files.",
    ),
    (flags.DEFINE_list, "stages", ",".join(usual.stages), "Those to train."),
    (flags.DEFINE_list, "steps", None, f"For each stage. By default {steps}."),
    (
      flags.DEFINE_string,
      "checkpoint",
      None,
      "A small model to start from, such as pi05-tiny/c1.",
    ),
    (flags.DEFINE_integer, "batch_size", usual.batch_size, "Examples a step."),
    (
      flags.DEFINE_integer,
      "episodes",
      usual.episodes,
      f"Demonstrations for each stage of actions. By default {episodes}.",
    ),
    (
      flags.DEFINE_integer,
      "seed",
      usual.seed,
      "Decides the first weights, the demonstrations and their order.",
    ),
    (
      flags.DEFINE_integer,
      "planted_layer",
      None,
      "Lets C2's actions read the image and the text at this layer only, so "
      "that a probe has a known answer to find.",
    ),
    (
      flags.DEFINE_string,
      "output_dir",
      None,
      "Gets a checkpoint for each stage. By default runs/train-FAMILY, or "
      "runs/train-FAMILY-libero.",
    ),
  ]:
    define(name, default, text, flag_values=values)  # type: ignore[operator]


def _main(values: flags.FlagValues) -> int:
  given = values.flag_values_dict()
  suffix = "-libero" if values.environment == "libero" else ""
  output_dir = given.pop("output_dir") or f"runs/train-{values.family}{suffix}"
  if not values["episodes"].present and values.environment == "libero":
    given["episodes"] = settings_lib.EPISODES["libero"]
  given["stages"] = tuple(values.stages)
  if values.steps is not None:
    if not all(text.isascii() and text.isdigit() for text in values.steps):
      raise errors.UserError(
        f"--steps={','.join(values.steps)} must be whole numbers, one a stage."
      )
    given["steps"] = tuple(map(int, values.steps))
  settings = settings_lib.Settings(**given)

  from vlatrace_jax.experiments.training import trainer
  from vlatrace_jax.system import compilation

  compilation.keep_programs()
  print(f"Done. Use it as --checkpoint={trainer.train(settings, output_dir)}")
  return 0


COMMAND = command.Command("train", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
