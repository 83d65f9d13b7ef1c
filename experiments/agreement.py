"""Checks that a policy scores the same here as in the original LIBERO.

It rolls the policy out on the same starts with the same noise, first on the
reference (mujoco, gl and float32) and then on each variant: the original
LIBERO, or one of our approximations. Run the same command again to resume it.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.system import limits

_VARIANTS = (
  "original",
  "warp_physics",
  "mjx_physics",
  "warp_renderer",
  "bfloat16",
)


def _define(values: flags.FlagValues) -> None:
  common_flags.define_policy(values)
  values.set_default("checkpoint", "pi05-tiny-libero")
  common_flags.define_suites(values, tabletop=False)
  values.set_default("suite", "libero_object")
  common_flags.define_original(values)
  flags.DEFINE_list(
    "against", "original", f"Any of {', '.join(_VARIANTS)}.", flag_values=values
  )
  flags.DEFINE_string(
    "condition", "baseline", "One knockout, or baseline.", flag_values=values
  )
  flags.DEFINE_integer(
    "trials", 10, "Starts for each task.", flag_values=values
  )
  flags.DEFINE_integer(
    "max_steps",
    None,
    "When an episode fails. By default the suite's limit.",
    flag_values=values,
  )
  flags.DEFINE_integer(
    "seed", 0, "Decides the policy's noise.", flag_values=values
  )
  flags.DEFINE_string(
    "output_dir", "runs/agreement", "Where to write.", flag_values=values
  )


def _main(values: flags.FlagValues) -> int:
  for variant in values.against or [""]:
    if variant not in _VARIANTS:
      raise errors.unknown("value of --against", variant, _VARIANTS)
  if values.dtype is not None:
    raise errors.UserError(
      "The reference runs in float32. Use --against=bfloat16, not --dtype."
    )
  if len(values.suite) != 1:
    raise errors.UserError("Name one --suite; a folder holds one.")
  errors.check_count("seed", values.seed, least=0, most=2**32 - 1)
  if values.max_steps is not None:
    limits.check("max_steps", values.max_steps)
  tasks = common_flags.tasks(values)

  from vlatrace_jax.envs.libero import catalog
  from vlatrace_jax.envs.libero import suite as suite_lib
  from vlatrace_jax.experiments.agreement_study import study
  from vlatrace_jax.system import compilation

  if values.suite[0] not in catalog.MAX_STEPS:
    raise errors.unknown("suite", values.suite[0], catalog.MAX_STEPS)
  (suite,) = common_flags.load_suites(values, values.suite)
  assert isinstance(suite, suite_lib.Suite)
  compilation.keep_programs()
  summary = study.run(
    lambda dtype: common_flags.load_policy(values, dtype=dtype),
    suite,
    variants=list(dict.fromkeys(values.against)),
    tasks=tasks,
    trials=values.trials,
    condition=values.condition,
    seed=values.seed,
    max_steps=values.max_steps or suite.max_steps,
    output_dir=values.output_dir,
    original_python=values.original_python,
  )
  shown = summary.set_index("variant").map("{:.4g}".format).T
  print(f"{shown.to_string()}\n\nTables are in {values.output_dir}.")
  return 0


COMMAND = command.Command("agreement", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
