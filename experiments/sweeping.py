"""What the probes' commands share: flags, their `Study`, and printing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
import dataclasses
import fnmatch
import pathlib
import typing
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax.experiments import cluster
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.probes import registry

if TYPE_CHECKING:
  from vlatrace_jax.probes import base
  from vlatrace_jax.runs import study as study_lib
  from vlatrace_jax.runs import tables
  from vlatrace_jax.runtime import recording

_Flag = command.Flag
# The kind of flag for each annotation that a probe's field may have.
_FLAG_KINDS: dict[Any, type] = {
  **{kind: kind for kind in (bool, int, float, str)},
  **{kind | None: kind for kind in (bool, int, float, str)},
  Sequence[str]: list,
  Sequence[str] | None: list,
}

_SWEEP_FLAGS = {
  "conditions": _Flag(
    list,
    "Knockouts: baseline, prefill, prefill_no_vl, prefill_no_image, "
    "gen_no_image, gen_no_text, gen_no_instruction, gen_no_structure, "
    "gen_structure_only, gen_no_newline, gen_no_prompt, or QUERY:KEY such as "
    "action:wrist. @14w3 limits one to three layers around 14, and @14w1h5 to "
    "head 5 of layer 14. Masks: target, gripper, robot, arm or background, "
    "then _black, _background or _mosaic. Also edit=ID, vision_only, "
    "language_only, no_film, guidance=WEIGHT and guidance_va=WEIGHT. "
    "Perturbations such as camera=0.5. Hidden states: "
    "ablate=SITE, steer=SITE:vector=FILE and patch=SITE:from=CONDITION. One "
    "object or word: mask=NAME, action:object=NAME and action:word=WORD. "
    "Times: @steps10-19, @before_grasp, @after_grasp and @denoise7-9. Join any "
    "of them with +.",
  ),
  "windows": _Flag(
    list,
    "all for every layer at once, and odd widths to try at each layer. 3s2 is "
    "a width of 3 at every second layer.",
    default="all",
  ),
  "heads": _Flag(
    list,
    "all for every head at once, and heads to try one at a time.",
    default="all",
  ),
  "controls": _Flag(
    bool,
    "Add a matched control for each mask, steering, and knockout of an object "
    "or a word, and test each against its control.",
    default=False,
  ),
  "trials": _Flag(
    int,
    "Starts for each task. LIBERO-Plus has one, which is then the default.",
    default=20,
  ),
  "stop_early": _Flag(
    float,
    "A margin in points, such as 10. A condition stops before its last trial "
    "once its effect is decided, or its drop is shown to be under the margin. "
    "Its tests then also allow adding trials after a look at the results.",
  ),
  "dry_run": _Flag(
    bool,
    "Print the episodes, the memory and time that they need, and the smallest "
    "drop that they can detect. It times some episodes, and writes nothing.",
    default=False,
  ),
  "max_steps": _Flag(
    int, "When an episode fails. By default the suite's own limit."
  ),
  "seed": _Flag(
    int,
    "Decides the policy's noise and the tabletop's starts, but not LIBERO's.",
    default=0,
  ),
  "batch_size": _Flag(
    int, "Episodes that run at once. By default it suits the engine."
  ),
  "policy_batch_size": _Flag(
    int,
    "Episodes in one call of the policy, on each device. By default it suits "
    "the model and the device's memory.",
  ),
  "shard": _Flag(
    str,
    "I/N runs share I, from 0, of N. Shards may write to one --output_dir at "
    "the same time.",
  ),
  "videos": _Flag(int, "How many episodes get a video.", default=0),
  "trajectories": _Flag(
    bool,
    "Store each episode's actions and path, for `vlatrace replay` and the "
    "report's episode explorer.",
    default=True,
  ),
  "physics": _Flag(
    str,
    "mujoco, mjx (approximate in LIBERO), warp (LIBERO), or auto: mujoco on a "
    "CPU.",
    default="auto",
  ),
  "renderer": _Flag(
    str,
    "What draws LIBERO: gl, as the original, or warp, which is approximate. By "
    "default the folder's, else gl.",
  ),
  "starts_dir": _Flag(
    str, "The --output_dir of `vlatrace settle`, if it had one."
  ),
  "edits": _Flag(
    str,
    "A CSV or JSONL list of edits. By default Table 5's, and the tabletop's.",
  ),
  "guide_checkpoint": _Flag(
    str, "The checkpoint that guidance_va runs without language."
  ),
  "labels": _Flag(
    str,
    "Your own faithful and biased predicates: a list with the columns suite, "
    "task, faithful and biased. Stored episodes are rescored, not replayed.",
  ),
  "output_dir": _Flag(str, "The run folder."),
}
# The flags of a sweep that mean nothing without rollouts under conditions.
ROLLOUT_FLAGS = (
  "stop_early",
  "dry_run",
  "controls",
  "videos",
  "trajectories",
  "edits",
  "guide_checkpoint",
  "labels",
  "shard",
  "renderer",
)

ATTENTION_FLAGS = {
  "layers": _Flag(
    list, "The layers that heatmaps average, such as 0,2,5-7. By default all."
  ),
  "attention_heads": _Flag(
    list, "The heads that heatmaps average, such as 0,2,5-7. By default all."
  ),
  "denoising_steps": _Flag(
    list,
    "The denoising steps that heatmaps average, such as 0,2,5-7. By default "
    "all.",
  ),
  "camera": _Flag(
    str, "The one that the report shows. All are scored.", default="main"
  ),
  "patch_rule": _Flag(
    str,
    "How the report gives patches to objects: by area, or by one pixel as the "
    "authors' toolkit does. Both are scored.",
    default="area",
  ),
  "views": _Flag(int, "How many episodes get overlays.", default=1),
}
LOCALIZE_FLAGS = ATTENTION_FLAGS | {
  "earlier_checkpoint": _Flag(
    str,
    "One to show beside --checkpoint, such as C1, or none. By default a "
    "built-in model's c1.",
  )
}
COUNTERFACTUAL_FLAGS = {
  "guidance": _Flag(
    list,
    "Weights of Counterfactual Action Guidance to add as conditions, such as "
    "1.5,2. It is training-free unless there is a --guide_checkpoint.",
  )
}

# The flags that go into the field of `Study` with the same name, as they are.
_STUDY_FIELDS = (
  "output_dir",
  "checkpoint",
  "env_seed",
  "conditions",
  "windows",
  "heads",
  "controls",
  "trials",
  "stop_early",
  "max_steps",
  "seed",
  "physics",
  "renderer",
  "edits",
  "labels",
  "videos",
  "trajectories",
  "batch_size",
  "policy_batch_size",
  "shard",
)


def define(
  values: flags.FlagValues, without: Sequence[str] = (), **defaults: Any
) -> None:
  """Adds a sweep's flags, some with the command's own defaults."""
  common_flags.define_policy(values)
  common_flags.define_suites(values)
  command.define(
    values,
    {
      name: flag._replace(default=defaults.get(name, flag.default))
      for name, flag in _SWEEP_FLAGS.items()
      if name not in without
    },
  )
  if "shard" not in without:
    cluster.define(values)


def define_config(values: flags.FlagValues, name: str) -> None:
  """Adds a flag for each field of a probe that has none yet.

  Args:
    values: The command's flags.
    name: The probe's. This imports it, and JAX with it.
  """
  probe_type = registry.load(name)
  annotations = typing.get_type_hints(probe_type)
  for field in dataclasses.fields(probe_type):
    if field.name in values:
      continue
    kind = _FLAG_KINDS.get(annotations[field.name])
    if kind is None:
      raise TypeError(
        f"{probe_type.__name__}.{field.name} cannot be a flag. Annotate it as "
        "bool, int, float, str or Sequence[str]."
      )
    default = getattr(probe_type(), field.name)
    if kind is list and default is not None:
      default = ",".join(default)
    text = field.metadata.get("help", f"An option of the {name} probe.")
    command.define(values, {field.name: _Flag(kind, text, default)})


def command_for(name: str) -> command.Command:
  """Returns the command of a listed probe that has no module here."""
  probe_type = registry.load(name)

  def define_flags(values: flags.FlagValues) -> None:
    without = ROLLOUT_FLAGS if probe_type.has_own_folder else ()
    define(values, without, output_dir=f"runs/{name}")
    define_config(values, name)

  return command.Command(
    name, probe_type.__doc__, define_flags, lambda values: run(name, values)
  )


def read_study(values: flags.FlagValues) -> study_lib.Study:
  """Returns the study that a command's flags describe."""
  tasks = common_flags.tasks(values)  # Before the slow import.

  from vlatrace_jax.runs import study as study_lib

  given = values.flag_values_dict()
  if common_flags.has_plus_suite(values) and "trials" not in command.typed(
    values
  ):
    given["trials"] = 1
  return study_lib.Study(
    **{
      name: given[name] for name in _STUDY_FIELDS if given.get(name) is not None
    },
    checkpoint_options=common_flags.policy_options(values),
    second_checkpoint=given.get("guide_checkpoint"),
    suites=values.suite or (),
    suite_options=common_flags.suite_options(values),
    tasks=tasks,
    flags=given,
  )


def read_probe(
  name: str, values: flags.FlagValues, **fields: Any
) -> base.Probe:
  """Returns a probe, with each field from the flag of its name if it is set."""
  probe_type = registry.load(name)
  given = values.flag_values_dict()
  if ATTENTION_FLAGS.keys() <= given.keys():
    given["attention"] = read_attention(values)
  for field in dataclasses.fields(probe_type):
    if given.get(field.name) is not None:
      fields.setdefault(field.name, given[field.name])
  return probe_type(**fields)


def read_attention(values: flags.FlagValues) -> recording.Attention:
  """Reads `ATTENTION_FLAGS`."""
  from vlatrace_jax.runtime import recording

  return recording.Attention(
    layers=common_flags.numbers(values, "layers") or (),
    heads=common_flags.numbers(values, "attention_heads") or (),
    denoising_steps=common_flags.numbers(values, "denoising_steps") or (),
    camera=values.camera,
    patch_rule=values.patch_rule,
    views=values.views,
  )


def run(name: str, values: flags.FlagValues) -> int:
  """Runs a probe as a command's flags describe it."""
  if data_flags.has_data(values, name):
    return run_on_data(values, {name: read_probe(name, values)}, [name])
  return run_probe(read_study(values), read_probe(name, values))


def run_on_data(
  values: flags.FlagValues,
  probes: Mapping[str, base.Probe],
  required: Sequence[str],
) -> int:
  """Runs probes on the dataset that --data names, and prints what they find."""
  from vlatrace_jax import tracing
  from vlatrace_jax.system import compilation

  study, source = read_study(values), data_flags.read_source(values)
  compilation.keep_programs()
  content = tracing.run_on_data(study, source, probes, required)
  print_ending(study.folder, [*content.findings, *content.notes])
  return 0


def run_probe(study: study_lib.Study, probe: base.Probe) -> int:
  """Runs a probe and prints what it found, or only prints its `--dry_run`."""
  from vlatrace_jax import tracing
  from vlatrace_jax.experiments import dry_run
  from vlatrace_jax.system import compilation

  compilation.keep_programs()
  if study.flags.get("dry_run"):
    dry_run.print_estimate([tracing.plan_probe(study, probe)])
    return 0
  results = tracing.run_probe(study, probe)
  if results is not None:
    return print_results(results, probe.printed_tables)
  content = probe.folder_report(study.folder)
  _print_tables(content.tables, probe.printed_tables)
  print_ending(study.folder, [*content.findings, *content.notes])
  return 0


def print_results(results: tables.Results, names: Sequence[str] = ()) -> int:
  """Prints some of a report's tables if it has them, its findings and notes."""
  if not results.shown:
    waiting = "Other shards are still running. The last writes the report."
    print("", *results.notes, waiting, sep="\n")
    return 0
  _print_tables(results.shown, [*names, "matched_controls"])
  print_ending(results.folder, [*results.findings, *results.notes])
  return 0


def _print_tables(shown: Mapping[str, Any], patterns: Sequence[str]) -> None:
  for pattern in patterns:
    for name in fnmatch.filter(shown, pattern):
      if not shown[name].folded or name == pattern:
        print(f"\n{shown[name].caption}", end="")
        command.print_table(shown[name].rows)


def print_ending(folder: pathlib.Path, sentences: Sequence[str]) -> None:
  """Prints a report's findings and notes, and where it is."""
  print("", *sentences, f"Report: {folder / 'report.html'}", sep="\n")
