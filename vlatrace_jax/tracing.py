"""Runs one probe on a study, or every probe into one folder."""

import collections
from collections.abc import Collection, Mapping, Sequence
import dataclasses
import logging

from vlatrace_jax import errors
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes import base
from vlatrace_jax.probes import registry
from vlatrace_jax.probes import reporting
from vlatrace_jax.probes.recordings import sample
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import page
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import schedule
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

_TABLETOP_SUITES = ("tabletop_goal",)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Step:
  """One probe's part of a trace.

  Attributes:
    name: The probe's.
    probe: The probe.
    opened: What it chose to run on.
    sweeps: What it rolls out.
    plans: A plan for each of those.
  """

  name: str
  probe: base.Probe
  opened: opening.OpenedStudy
  sweeps: Sequence[opening.OpenedStudy]
  plans: Sequence[plan_lib.Plan]

  @property
  def is_for_this_shard(self) -> bool:
    """An open-loop probe takes minutes, so it is left to the first shard."""
    return not (
      self.probe.has_own_folder and self.opened.study.own_shard.number
    )

  def other_rollouts(self) -> list[int]:
    """Returns what `Probe.other_rollouts` does, for this shard."""
    if not self.is_for_this_shard:
      return []
    return self.probe.other_rollouts(self.opened)


def run_probe(
  study: study_lib.Study, probe: base.Probe
) -> tables.Results | None:
  """Runs one probe, with its own default suites and conditions."""
  opened = _open_for(probe, study)
  sweeps = probe.sweeps(opened)
  if study.stop_early is not None and len(sweeps) > 1:
    (step,) = _corrected_together([_step("", probe, opened)])
    sweeps = list(step.sweeps)
  return probe.run(opened, sweeps, reporting.publish)


def plan_probe(study: study_lib.Study, probe: base.Probe) -> Step:
  """Returns what `run_probe` would run."""
  name = next(
    (name for name, kind in registry.load_all().items() if kind is type(probe)),
    type(probe).__name__,
  )
  (step,) = _corrected_together([_step(name, probe, _open_for(probe, study))])
  return step


def plan_trace(
  study: study_lib.Study,
  probes: Mapping[str, base.Probe],
  required: Collection[str] = (),
) -> list[Step]:
  """Opens a study, and refuses now what would be refused hours into it.

  Args:
    study: What all the probes share.
    probes: By name.
    required: Those that the user asked for. Any other that does not fit is left
      out, with a warning.

  Returns:
    The steps in the order in which they run.
  """
  study = study.replace(suites=base.default_suites(study, _TABLETOP_SUITES))
  for probe in probes.values():
    labels_lib.check(["baseline", *probe.conditions(study)])
  _refuse_overwriting(study)
  traced = opening.open_study(study)
  steps = []
  for name, probe in probes.items():
    try:
      steps.append(_plan_step(name, probe, traced))
    except base.NotApplicableError as reason:
      if name in required:
        raise errors.UserError(
          f"{errors.option('probes')} names {name}, but {reason}."
        ) from None
      _log.warning("%s is left out: %s.", name, reason)
  steps.sort(key=_place_in_trace)
  if not steps or _place_in_trace(steps[-1]) == 0:
    raise errors.UserError(
      "A trace needs a probe that runs episodes. Run any other by its own "
      "command, such as `vlatrace cka`."
    )
  return _corrected_together(steps)


def run_trace(steps: Sequence[Step]) -> tables.Results:
  """Runs what `plan_trace` returned, and writes one report at the end."""
  for step in steps:
    if not step.is_for_this_shard:
      continue
    _log.info("\n== %s ==", step.name)
    report = reporting.publish if step is steps[-1] else None
    results = step.probe.run(step.opened, step.sweeps, report)
  assert results is not None  # The last step runs episodes.
  return results


def run_on_data(
  study: study_lib.Study,
  source: sample.Source,
  probes: Mapping[str, base.Probe],
  required: Collection[str] = (),
) -> page.Content:
  """Runs probes open-loop on a dataset, as for `plan_trace`, and reports."""
  files.check_folder("output_dir", study.folder)
  opened = data_study.DataStudy(study, source)
  work = {}
  # Those with folders of their own come last, as they may open other weights.
  for name in sorted(probes, key=lambda name: probes[name].has_own_folder):
    try:
      work[name] = probes[name].plan_on_data(opened)
    except base.NotApplicableError as reason:
      if name in required:
        raise errors.UserError(
          f"{name} cannot be run on a dataset: {reason}."
        ) from None
      _log.warning("%s is left out: %s.", name, reason)
  with files.locked("output_dir", study.folder):
    opened.begin()
    for name, run in work.items():
      _log.info("\n== %s ==", name)
      run()
    return reporting.publish_data(study.folder)


def _open_for(probe: base.Probe, study: study_lib.Study) -> opening.OpenedStudy:
  study = probe.with_defaults(study)
  if not probe.has_own_folder:
    _refuse_overwriting(study)
  return opening.open_study(study, is_run_folder=not probe.has_own_folder)


def _plan_step(
  name: str, probe: base.Probe, traced: opening.OpenedStudy
) -> Step:
  opened = probe.for_trace(traced)
  if probe.has_own_folder:
    folder = traced.study.folder / name
    opened = opened.replace(output_dir=folder, stop_early=None)
  return _step(name, probe, opened)


def _step(name: str, probe: base.Probe, opened: opening.OpenedStudy) -> Step:
  sweeps = probe.sweeps(opened)
  plans = [
    planning.prepare(sweep, store.read_settings(sweep.study.folder))
    for sweep in sweeps
  ]
  return Step(name, probe, opened, sweeps, plans)


def _corrected_together(steps: Sequence[Step]) -> list[Step]:
  """Gives each sweep its plan, and all the comparisons of its folder."""
  cells: dict[object, set[tuple[str, str]]] = collections.defaultdict(set)
  for step in steps:
    for sweep, plan in zip(step.sweeps, step.plans, strict=True):
      cells[sweep.study.folder].update(schedule.compared_tasks(plan))

  def told(
    sweep: opening.OpenedStudy, plan: plan_lib.Plan
  ) -> opening.OpenedStudy:
    together = frozenset(cells[sweep.study.folder])
    return dataclasses.replace(sweep, cells_of_other_sweeps=together, plan=plan)

  return [
    dataclasses.replace(step, sweeps=list(map(told, step.sweeps, step.plans)))
    for step in steps
  ]


def _place_in_trace(step: Step) -> int:
  """Returns a key that orders steps. 0 is for those outside the run folder."""
  studies = [sweep.study for sweep in step.sweeps]
  if step.probe.has_own_folder or not studies:
    return 0  # The last sweep's report takes its folder in.
  if any(study.attention for study in studies):
    return 1  # Any later, it would have to replay the shared baseline.
  if any(study.labels for study in studies):
    return 3  # A folder keeps the goal labels of its last sweep only.
  return 2


def _refuse_overwriting(study: study_lib.Study) -> None:
  reporting.refuse_overwriting(
    study.folder, edits=study.edits, labels=study.labels
  )
