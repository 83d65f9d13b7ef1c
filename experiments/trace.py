"""Runs the whole evidence chain as one study, and writes its report.

CKA, knockouts, attention localization, masking, editing and the counterfactual
test share one folder and their baselines. With no flags it traces the built-in
pi05-tiny on the tabletop. Run the same command again to resume it.
"""

from __future__ import annotations

from collections.abc import Mapping
import logging
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax.experiments import cka
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.experiments import counterfactual
from vlatrace_jax.experiments import edit
from vlatrace_jax.experiments import localize
from vlatrace_jax.experiments import sweeping

if TYPE_CHECKING:
  from vlatrace_jax import env

PROBES = ("cka", "localize", "knockout", "mask", "edit", "counterfactual")

_OF_CKA = (
  *("sample_count", "seed", "dtype", "tokenizer"),
  *("libero_root", "robosuite_root"),
)

_log = logging.getLogger("vlatrace_jax.trace")


class Step(NamedTuple):
  """One probe's sweep: its suites, and its other arguments for `sweep.run`."""

  probe: str
  suites: list[env.Suite]
  given: dict[str, Any]


def _define(values: flags.FlagValues) -> None:
  sweeping.define(
    values,
    conditions="baseline,prefill,gen_no_text,gen_no_image",
    windows="all,3",
    trials=None,
    output_dir="runs/trace",
  )
  values["trials"].help += " By default 20, or 8 for a small model."
  localize.define_attention(values)
  counterfactual.define_guidance(values)
  lists = [
    ("probes", None, f"Any of {', '.join(PROBES)}. By default all that fit."),
    ("masks", None, "The visual masks. By default the paper's 14."),
    (
      *("stages", None),
      "The checkpoints that CKA compares, such as C0,C1,C2. By default a "
      "built-in model's three, else --earlier_checkpoint and --checkpoint.",
    ),
    ("samples", None, "As for `vlatrace cka`. By default the suites."),
    (
      *("counterfactual_suite", None),
      "By default tabletop_cf for a small model, and LIBERO-CF's four if there "
      "is a --libero_cf_root.",
    ),
  ]
  for name, default, text in lists:
    flags.DEFINE_list(name, default, text, flag_values=values)
  flags.DEFINE_integer(
    "sample_count", None, "As for `vlatrace cka`.", flag_values=values
  )
  flags.DEFINE_boolean(
    "dry_run",
    False,
    "Print the episodes, time a few steps to estimate the memory and time that "
    "they need, and write nothing.",
    flag_values=values,
  )


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax import sweep
  from vlatrace_jax.experiments import estimating
  from vlatrace_jax.probes import folders
  from vlatrace_jax.storage import shards

  probes = values.probes or PROBES
  for probe in probes:
    if probe not in PROBES:
      raise errors.unknown("probe", probe, PROBES)
  if values.trials is None:
    values.set_default("trials", 8 if sweeping.is_small(values) else 20)
  names = sweeping.suite_names(values, small=["tabletop_goal"])
  every = [
    *values.conditions,
    *(values.masks or ()),
    *counterfactual.guided(values),
  ]
  policy, suites = sweeping.load(values, names, every)
  given = sweeping.arguments(values)  # It opens --guide_checkpoint.
  steps = [
    step
    for probe in PROBES[1:]
    if probe in probes and (step := _step(probe, values, policy, suites, given))
  ]
  if not steps:
    raise errors.UserError("For CKA alone, run `vlatrace cka`.")
  stages = _stages(values, policy) if "cka" in probes else None
  # What would be refused hours from now is refused first.
  plans = estimating.plans(policy, steps)
  earlier = None
  if localizing := [step for step in steps if step.probe == "localize"]:
    earlier = localize.open_earlier(values, policy, suites)
  if earlier is not None:
    estimating.plans(earlier, localizing)
  if values.dry_run:
    estimating.report(plans, values, earlier is not None)
    return 0
  # CKA takes minutes, and is the first shard's.
  if stages and not shards.Shard.parse(values.shard).of_this_process().number:
    _log.info("\n== cka ==")
    cka.run(
      stages,
      values.samples or (None if sweeping.is_small(values) else names),
      output_dir=os.path.join(values.output_dir, folders.CKA),
      **{name: getattr(values, name) for name in _OF_CKA},
    )
  for step in steps:
    _log.info("\n== %s ==", step.probe)
    if step.probe == "localize":
      localize.run_earlier(values, earlier, step.suites, step.given)
    results = sweep.run(
      policy, step.suites, **step.given, report=step is steps[-1]
    )
  return sweeping.finish(results)


def _step(
  probe: str,
  values: flags.FlagValues,
  policy: Any,
  suites: list[env.Suite],
  arguments: Mapping[str, Any],
) -> Step | None:
  from vlatrace_jax import env
  from vlatrace_jax import policy as policy_lib
  from vlatrace_jax.interventions import masking

  described = policy_lib.for_suite(policy, suites[0].name).description
  bare = [it.name for it in suites if not isinstance(it, env.ProbedSuite)]
  if bare and probe in ("localize", "mask", "edit"):
    return _skip(values, probe, f"{bare[0]} is no `env.ProbedSuite`")
  if probe == "localize" and described.patches is None:
    return _skip(values, probe, "the policy is no `policy.RecordsAttention`")
  given = dict(arguments)
  if probe != "counterfactual":
    given |= {"guide": None, "labels": None}
  if probe != "knockout":
    given |= {"windows": ["all"], "heads": ["all"], "videos": 0}
  if probe == "localize":
    labels, given["attention"] = ["baseline"], localize.attention(values)
  elif probe == "knockout":
    labels = values.conditions
  elif probe == "mask":
    labels = values.masks or list(masking.OF_THE_PAPER)
  elif probe == "edit":
    labels = edit.listed(values, suites)[0]
    if not labels:
      return _skip(values, probe, "no edit is for these tasks; see --edits")
  else:
    names = values.counterfactual_suite
    if not names and sweeping.is_small(values):
      names = counterfactual.TABLETOP
    elif not names and (values.libero_cf_root or os.getenv("LIBERO_CF_ROOT")):
      names = counterfactual.HEADLINE
    if not names:
      return _skip(values, probe, "it needs --libero_cf_root")
    suites = common_flags.load_suites(values, names, described.env_seed)
    labels = [*counterfactual.CONTROLS, *counterfactual.guided(values)]
  return Step(probe, suites, given | {"conditions": ["baseline", *labels]})


def _stages(values: flags.FlagValues, policy: Any) -> list[str] | None:
  from vlatrace_jax.models import released
  from vlatrace_jax.models.tiny import folder
  from vlatrace_jax.plugins import factories

  name = values.checkpoint or models.DEFAULT
  if not values.samples and any(map(factories.is_factory, values.suite or ())):
    return _skip(values, "cka", "it needs --samples for a suite of your own")
  if values.stages or name in folder.BUILT_IN:
    return values.stages or [name]
  if released.SUITE in os.fspath(released.address(name)):
    return _skip(values, "cka", "it needs --stages, as each suite has a model")
  if not hasattr(policy, "prepare_probe"):
    return _skip(values, "cka", "the policy is no `policy.Encoder`")
  return [*filter(None, [localize.earlier_checkpoint(values)]), name]


def _skip(values: flags.FlagValues, probe: str, reason: str) -> Any:
  if values.probes:
    raise errors.UserError(f"--probes names {probe}, but {reason}.")
  _log.warning("%s is left out: %s.", probe, reason)


COMMAND = command.Command("trace", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
