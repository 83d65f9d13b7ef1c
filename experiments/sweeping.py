"""What the commands that play episodes share: flags, opening and printing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax.experiments import cluster
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags

if TYPE_CHECKING:
  from vlatrace_jax import env
  from vlatrace_jax import policy
  from vlatrace_jax import sweep

TABLE_2 = (
  "baseline,prefill,gen_no_text,gen_no_image,prefill+gen_no_text,"
  "prefill+gen_no_image"
)

_LISTS, _COUNTS = flags.DEFINE_list, flags.DEFINE_integer
_STRINGS = flags.DEFINE_string
# Each flag's kind, usual default and help.
_FLAGS: dict[str, tuple[Any, Any, str]] = {
  "conditions": (
    *(_LISTS, None),
    "Knockouts: baseline, prefill, prefill_no_vl, prefill_no_image, "
    "gen_no_image, gen_no_text, gen_no_instruction, gen_no_structure, "
    "gen_structure_only, gen_no_newline, gen_no_prompt, or QUERY:KEY such as "
    "action:wrist. @14w3 limits one to three layers around 14, and @14w1h5 to "
    "head 5 of layer 14. Masks: target, gripper, robot, arm or background, "
    "then _black, _background or _mosaic. Also edit=ID, vision_only, "
    "language_only, guidance=WEIGHT and guidance_va=WEIGHT. Join any of them "
    "with +.",
  ),
  "windows": (
    *(_LISTS, "all"),
    "all for every layer at once, and odd widths to try at each layer.",
  ),
  "heads": (
    *(_LISTS, "all"),
    "all for every head at once, and heads to try one at a time.",
  ),
  "trials": (_COUNTS, 20, "Starts for each task."),
  "max_steps": (
    *(_COUNTS, None),
    "When an episode fails. By default the suite's own limit.",
  ),
  "seed": (
    *(_COUNTS, 0),
    "Decides the policy's noise and the tabletop's starts, but not LIBERO's.",
  ),
  "batch_size": (
    *(_COUNTS, None),
    "Episodes that run at once. By default it suits the engine.",
  ),
  "policy_batch_size": (
    *(_COUNTS, None),
    "Episodes in one call of the policy, on each device. By default it suits "
    "the model and the device's memory.",
  ),
  "shard": (
    *(_STRINGS, None),
    "I/N plays share I, from 0, of N. Shards may write to one --output_dir at "
    "the same time.",
  ),
  "videos": (_COUNTS, 0, "How many episodes to film."),
  "physics": (
    *(_STRINGS, "auto"),
    "mujoco, mjx (approximate in LIBERO), warp (LIBERO), or auto: mujoco on a "
    "CPU.",
  ),
  "renderer": (
    *(_STRINGS, None),
    "What draws LIBERO: gl, as the original, or warp, which is approximate. By "
    "default the folder's, else gl.",
  ),
  "starts_dir": (
    *(_STRINGS, None),
    "The --output_dir of `vlatrace settle`, if it had one.",
  ),
  "edits": (
    *(_STRINGS, None),
    "A CSV or JSONL list of edits. By default Table 5's, and the tabletop's.",
  ),
  "guide_checkpoint": (
    *(_STRINGS, None),
    "The checkpoint that guidance_va runs without language.",
  ),
  "labels": (
    *(_STRINGS, None),
    "Your own faithful and biased predicates: a list with the columns suite, "
    "task, faithful and biased. Stored episodes are rescored, not replayed.",
  ),
  "output_dir": (_STRINGS, None, "The run folder."),
}
_PASSED_ON = (
  *("windows", "heads", "trials", "max_steps", "seed", "physics"),
  *("batch_size", "policy_batch_size", "videos", "edits", "labels"),
  *("output_dir", "shard", "renderer"),
)


def define(
  values: flags.FlagValues, without: Sequence[str] = (), **defaults: Any
) -> None:
  """Adds a sweep's flags, some with the command's own defaults."""
  common_flags.define_policy(values)
  common_flags.define_suites(values)
  for name, (add, default, text) in _FLAGS.items():
    if name not in without:
      add(name, defaults.get(name, default), text, flag_values=values)
  if "shard" not in without:
    cluster.define(values)


def is_small(values: flags.FlagValues) -> bool:
  """Returns whether the checkpoint is a model of the tabletop."""
  from vlatrace_jax.models import opening

  return bool(opening.default_suites(values.checkpoint))


def suite_names(
  values: flags.FlagValues,
  small: Sequence[str] = (),
  large: Sequence[str] = (),
) -> list[str]:
  """Returns `--suite`, or the command's default for the kind of checkpoint."""
  from vlatrace_jax.models import opening

  own = opening.default_suites(values.checkpoint)
  names = values.suite or ((small or own) if own else large)
  if not names:
    command.require(values, "suite")
  return list(names)


def load(
  values: flags.FlagValues,
  names: Sequence[str],
  conditions: Sequence[str],
  follow_folder: bool = True,
) -> tuple[policy.Policy, list[env.Suite]]:
  """Opens the checkpoint, which may download gigabytes, after other checks."""
  tasks = common_flags.tasks(values)

  from vlatrace_jax import policy as policy_lib
  from vlatrace_jax import sweep
  from vlatrace_jax.interventions import edit_lists
  from vlatrace_jax.interventions import labels as labels_lib
  from vlatrace_jax.runs import plan
  from vlatrace_jax.runs import planning
  from vlatrace_jax.storage import shards
  from vlatrace_jax.system import compilation

  given = values.flag_values_dict()
  labels_lib.check(
    conditions, *(given.get(it) or ["all"] for it in ("windows", "heads"))
  )
  sweep.check_counts(
    seed=values.seed,
    batch_size=values.batch_size,
    policy_batch_size=values.policy_batch_size,
    videos=given.get("videos", 0),
  )
  shards.Shard.parse(given.get("shard"))
  if given.get("edits"):
    edit_lists.read_or_built_in(values.edits)
  suites = common_flags.load_suites(values, names)
  for suite in suites:
    suite.choose_physics(values.physics)
    planning.with_renderer(suite, given.get("renderer"))
    # Which recording is wanted may depend on the checkpoint.
    if values.starts_dir is None or values.env_seed is not None:
      plan.Part.of(suite, tasks, values.trials, values.max_steps)
  stored = sweep.stored_settings(values.output_dir) if follow_folder else {}
  opened = common_flags.load_policy(values, dtype=stored.get("dtype"))
  described = policy_lib.for_suite(opened, suites[0].name).description
  compilation.keep_programs()
  return opened, common_flags.load_suites(values, names, described.env_seed)


def arguments(values: flags.FlagValues) -> dict[str, Any]:
  """Returns the arguments of `sweep.run` that flags give."""
  given = values.flag_values_dict()
  passed = {name: given[name] for name in _PASSED_ON if name in given}
  if given.get("guide_checkpoint"):
    passed["guide"] = beside(values, values.guide_checkpoint)
  return passed | {"tasks": common_flags.tasks(values), "flags": given}


def beside(values: flags.FlagValues, checkpoint: str) -> policy.Policy:
  """Opens a second checkpoint with the flags and precision of the first."""
  from vlatrace_jax import sweep

  stored = sweep.stored_settings(values.output_dir)
  return common_flags.load_policy(values, checkpoint, dtype=stored.get("dtype"))


def run(
  values: flags.FlagValues,
  names: Sequence[str],
  conditions: Sequence[str],
  **others: Any,
) -> sweep.Results:
  """Runs the sweep that the flags describe."""
  from vlatrace_jax import sweep

  opened, suites = load(values, names, conditions)
  return sweep.run(
    opened, suites, conditions=conditions, **arguments(values) | others
  )


def finish(results: sweep.Results, *tables: str) -> int:
  """Prints those of some tables that a report has, its findings and notes."""
  from vlatrace_jax.report import page

  for name in tables:
    if name in results.shown:
      print(f"\n{results.shown[name].caption}", end="")
      command.print_table(results.shown[name].rows)
  report = f"Report: {results.folder / page.NAME}"
  if not results.shown:
    report = "Other shards are still running. The last writes the report."
  print("", *results.findings, *results.notes, report, sep="\n")
  return 0
