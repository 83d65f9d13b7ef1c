"""Sweeps attention knockouts, and reports success rates with intervals.

Run the same command again to resume it, or with more trials, tasks, suites,
conditions or windows to add to its folder.
"""

import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags

_TABLE_2 = (
  "baseline,prefill,gen_no_text,gen_no_image,prefill+gen_no_text,"
  "prefill+gen_no_image"
)


def _define(values: flags.FlagValues) -> None:
  common_flags.define_policy(values)
  common_flags.define_suites(values)
  lists = [
    (
      "conditions",
      _TABLE_2,
      "Knockouts: baseline, prefill, prefill_no_vl, prefill_no_image, "
      "gen_no_image, gen_no_text, gen_no_instruction, gen_no_structure, "
      "gen_structure_only, gen_no_newline, gen_no_prompt, or QUERY:KEY such as "
      "action:wrist. Join them with +. @14w3 limits one to three layers around "
      "14, and @14w1h5 to head 5 of layer 14.",
    ),
    (
      "windows",
      "all",
      "all for every layer at once, and odd widths to try at each layer.",
    ),
    (
      "heads",
      "all",
      "all for every head at once, and heads to try one at a time.",
    ),
  ]
  for name, default, text in lists:
    flags.DEFINE_list(name, default, text, flag_values=values)
  counts = [
    ("trials", 20, "Starts for each task."),
    (
      "max_steps",
      None,
      "When an episode fails. By default the suite's own limit.",
    ),
    (
      "seed",
      0,
      "Decides the policy's noise and the tabletop's starts, but not LIBERO's.",
    ),
    (
      "batch_size",
      None,
      "Episodes that run at once. By default it suits the engine.",
    ),
    (
      "policy_batch_size",
      None,
      "Episodes in one call of the policy. By default it suits the model and "
      "the device.",
    ),
    ("videos", 0, "How many episodes to film."),
  ]
  for name, count, text in counts:
    flags.DEFINE_integer(name, count, text, flag_values=values)
  strings = [
    (
      "physics",
      "auto",
      "mujoco, mjx (the tabletop), warp (LIBERO), or auto: mujoco on a CPU.",
    ),
    (
      "starts_dir",
      None,
      "The --output_dir of `vlatrace settle`, if it had one.",
    ),
    ("output_dir", "runs/knockout", "The run folder."),
  ]
  for name, string, text in strings:
    flags.DEFINE_string(name, string, text, flag_values=values)


def _main(values: flags.FlagValues) -> int:
  tasks = common_flags.tasks(values)

  from vlatrace_jax import conditions
  from vlatrace_jax import policy as policy_lib
  from vlatrace_jax import sweep
  from vlatrace_jax.models import opening
  from vlatrace_jax.runs import plan
  from vlatrace_jax.runs import store
  from vlatrace_jax.runs import tables
  from vlatrace_jax.system import compilation

  # Opening a checkpoint may download gigabytes, so first check all else.
  conditions.check(values.conditions, values.windows, values.heads)
  sweep.check_counts(
    seed=values.seed,
    batch_size=values.batch_size,
    policy_batch_size=values.policy_batch_size,
    videos=values.videos,
  )
  names = values.suite or opening.default_suites(values.checkpoint)
  if not names:
    command.require(values, "suite")
  for suite in common_flags.load_suites(values, names):
    suite.choose_physics(values.physics)
    # Which recording is wanted may depend on the checkpoint.
    if values.starts_dir is None or values.env_seed is not None:
      plan.Part.of(suite, tasks, values.trials, values.max_steps)
  stored = sweep.stored_settings(values.output_dir)
  policy = common_flags.load_policy(values, dtype=stored.get("dtype"))
  described = policy_lib.for_suite(policy, names[0]).description
  suites = common_flags.load_suites(values, names, described.env_seed)

  compilation.keep_programs()
  results = sweep.run(
    policy,
    suites,
    tasks=tasks,
    flags=values.flag_values_dict(),
    conditions=values.conditions,
    output_dir=values.output_dir,
    windows=values.windows,
    heads=values.heads,
    trials=values.trials,
    max_steps=values.max_steps,
    seed=values.seed,
    physics=values.physics,
    batch_size=values.batch_size,
    policy_batch_size=values.policy_batch_size,
    videos=values.videos,
  )

  print("\nSuccess rate [95% interval] successes/episodes", end="")
  command.print_table(tables.by_suite(results.summary))
  print(
    "", *results.notes, f"Report: {results.folder / store.REPORT}", sep="\n"
  )
  return 0


COMMAND = command.Command("knockout", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
