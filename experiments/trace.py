"""Runs the whole evidence chain as one study, and writes its report.

CKA, knockouts, patching, attention localization, masking, editing and the
counterfactual test share one folder and their baselines. With no flags it
traces the built-in pi05-tiny on the tabletop. The same command resumes it.
"""

import sys
from typing import Any

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import data_flags
from vlatrace_jax.experiments import sweeping
from vlatrace_jax.probes import registry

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
  from vlatrace_jax.experiments import dry_run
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
    dry_run.print_estimate(steps)
    return 0
  return sweeping.print_results(tracing.run_trace(steps))


COMMAND = command.Command("trace", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
