"""Runs the whole evidence chain as one study, and writes its report.

CKA, knockouts, patching, attention localization, masking, editing and the
counterfactual test share one folder and their baselines. With no flags it
traces the built-in pi05-tiny on the tabletop. The same command resumes it.
"""

from __future__ import annotations

from collections.abc import Sequence
import sys
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping
from vlatrace_jax.probes import registry

if TYPE_CHECKING:
  from vlatrace_jax import tracing

# Defaults of any of the flags, for a small model of each benchmark. They keep
# its trace short enough for a laptop.
_SMALL_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
  "tabletop": {"trials": 8},
  # One scene, whose five tasks give each condition 20 episodes.
  "libero": {
    "suite": "libero_goal",
    "trials": 4,
    "windows": "all,1",
    "masks": "target_black,gripper_black,background_black",
  },
}
# A movement is not all or nothing, so single layers show an effect.
_DATA_DEFAULTS = {"windows": "all,1"}

_FLAGS = {
  "probes": command.Flag(
    list,
    "Any of cka, localize, knockout, patch, mask, edit and counterfactual. By "
    "default all that fit.",
  ),
  "masks": command.Flag(list, "The visual masks. By default the paper's 14."),
  "stages": command.Flag(
    list,
    "The checkpoints that CKA compares, such as C0,C1,C2. By default a "
    "built-in model's three, else --earlier_checkpoint and --checkpoint.",
  ),
  "samples": command.Flag(
    list, "As for `vlatrace cka`. By default the suites."
  ),
  "sample_count": command.Flag(
    int,
    "As for `vlatrace cka`. With --data, also the other probes' frames: by "
    "default 64.",
  ),
  "frames": command.Flag(str, "As for `vlatrace cka`."),
  "counterfactual_suite": command.Flag(
    list,
    "By default tabletop_cf for a small model of the tabletop, and LIBERO-CF's "
    "four if there is a --libero_cf_root.",
  ),
  "prefill_directions": command.Flag(
    bool,
    "Beside prefill, run image:text and text:image alone, at all layers.",
    default=True,
  ),
  "dry_run": command.Flag(
    bool,
    "Print the episodes, time a few steps to estimate the memory and time that "
    "they need, and write nothing.",
    default=False,
  ),
}


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values,
    conditions="baseline,prefill,gen_no_text,gen_no_image",
    windows="all,3",
    output_dir="runs/trace",
  )
  values["trials"].help += " A small model gets fewer."
  command.define(values, sweeping.LOCALIZE_FLAGS)
  command.define(values, sweeping.COUNTERFACTUAL_FLAGS)
  command.define(values, _FLAGS)
  data_flags.define(values)
  for name in registry.PROBES:
    # The flags of the others are above, so that --help need not import them.
    if name not in cli.COMMANDS and registry.load(name).is_traced:
      sweeping.define_config(values, name)


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax import tracing
  from vlatrace_jax.runs import opening
  from vlatrace_jax.system import compilation

  has_data = data_flags.has_data(values, "trace")
  benchmark = opening.small_model_benchmark(values.checkpoint) or ""
  defaults = _SMALL_MODEL_DEFAULTS.get(benchmark, {})
  for name, default in (_DATA_DEFAULTS if has_data else defaults).items():
    values.set_default(name, default)
  traced = [
    name for name, probe in registry.load_all().items() if probe.is_traced
  ]
  for name in values.probes or ():
    if name not in traced:
      raise errors.unknown("probe", name, traced)
  probes = {
    name: sweeping.read_probe(name, values)
    for name in traced
    if name in (values.probes or traced)
  }
  required = values.probes if values["probes"].present else ()
  if has_data:
    return sweeping.run_on_data(values, probes, required)
  study = sweeping.read_study(values)
  compilation.keep_programs()
  steps = tracing.plan_trace(study, probes, required)
  if values.dry_run:
    _print_estimate(steps)
    return 0
  return sweeping.print_results(tracing.run_trace(steps))


def _print_estimate(steps: Sequence[tracing.Step]) -> None:
  """Prints each probe's new episodes, then memory and time."""
  import tqdm

  from vlatrace_jax.runs import estimating

  rows = [["probe", "episodes", "to run", "steps at most"]]
  counter, new_episodes, max_steps = estimating.WorkCounter(), 0, 0
  for step in steps:
    by_sweep = [
      counter.add(sweep.study, plan)
      for sweep, plan in zip(step.sweeps, step.plans, strict=True)
    ]
    if others := step.other_rollouts():
      by_sweep.append(estimating.Work(len(others), len(others), sum(others)))
    if not by_sweep:
      continue
    work = estimating.Work(*map(sum, zip(*by_sweep, strict=True)))
    rows.append([step.name, *map(str, work)])
    new_episodes += work.new_episodes
    max_steps += work.max_steps
  command.print_table([*rows, ["all", "", str(new_episodes), str(max_steps)]])

  print("Timing a few steps...", flush=True)
  first = next(step for step in steps if step.sweeps)
  speed = estimating.measure_speed(
    first.plans[-1], first.opened.study.batch_size
  )
  memory = f"Memory: about {speed.host_bytes / 1e9:.1f} GB on the host"
  if speed.device_bytes:
    memory += f", and {speed.device_bytes / 1e9:.1f} GB on the accelerator"
  print(f"{memory}.")
  duration = tqdm.tqdm.format_interval(max_steps * speed.seconds_per_step)
  print(
    f"Time: about {duration} if every episode runs to its limit, at "
    f"{1000 * speed.seconds_per_step:.2f} ms a step. Successes end sooner; "
    "compiling and CKA's comparisons come on top."
  )


COMMAND = command.Command("trace", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
