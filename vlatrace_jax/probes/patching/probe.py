"""`vlatrace patch`: from two conditions to a map, and rollouts that test it."""

from collections.abc import Sequence
import dataclasses
import pathlib
from typing import Any

import numpy as np
import pandas

from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites as sites_lib
from vlatrace_jax.interventions import base as interventions_base
from vlatrace_jax.interventions import instructions
from vlatrace_jax.interventions import labels
from vlatrace_jax.probes import base
from vlatrace_jax.probes import baseline_frames
from vlatrace_jax.probes.patching import mapping
from vlatrace_jax.probes.patching import sections
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import result_tables
from vlatrace_jax.storage import store
from vlatrace_jax.system import files
from vlatrace_jax.system import host
from vlatrace_jax.system import lists

KIND, FORMAT_VERSION = "patch", 1
MAP, PRODUCTS, ROLLOUTS = "patching.csv", "products.npz", "rollouts"

_Need = interventions_base.Need
_USUAL = ("baseline", instructions.NEXT)
_TRIALS_IN_A_TRACE = 2


@dataclasses.dataclass(frozen=True)
class Patching(base.Probe):
  """Maps which sites carry the difference between two conditions' actions.

  The defaults are those of a trace's small map.

  Attributes:
    compared: The condition that is run, and the donor. By default the baseline
      and the next task's instruction.
    sites: Those to patch, at each layer.
    roles: The prefix's tokens, one role or group at a time.
    each_head: Whether a site with heads is also patched head by head.
    episode_frames: Observations of each episode.
    confirm: How many of each site's strongest places are rolled out.
  """

  compared: Sequence[str] | None = None
  sites: Sequence[str] = ("prefix.resid_pre", "action.head_out")
  roles: Sequence[str] | None = None
  each_head: bool = False
  episode_frames: int = 2
  confirm: int = 0

  printed_tables = ("strongest_places", "confirmation")
  tabletop_suites = ("tabletop_goal",)
  has_own_folder = True

  def __post_init__(self) -> None:
    errors.check_count("frames", self.episode_frames)
    errors.check_count("confirm", self.confirm, least=0)
    sites_lib.check(self.sites or [""], sites_lib.ALL)
    if self.compared is not None:
      if len(self.compared) != 2:
        raise errors.UserError(
          f"{errors.option('conditions')} must name two: the one that is run "
          f"and the donor, as in {','.join(_USUAL)}."
        )
      missing = (_Need.SECOND_PASS, _Need.SECOND_POLICY, _Need.GRASPS)
      labels.refuse_needs(self.compared, missing, "mapped by patching")

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """See `base.Probe`."""
    suites = base.one_suite(study, self.tabletop_suites)
    return study.replace(suites=suites)

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """Takes the first suite. Adding to a trace leaves its map as it is."""
    _require_sites(traced.description)
    suite = traced.suites[0]
    if len({task.instruction for task in suite.tasks}) < 2:
      raise base.NotApplicableError(f"{suite.name} has only one instruction")
    path = traced.study.folder / KIND
    stored = {}
    if (path / baseline_frames.FILE).exists():
      stored = _open(path).manifest["settings"]
    if stored.get("suite", suite.name) != suite.name:
      raise base.NotApplicableError(f"the folder's map is of {stored['suite']}")
    trials = min(_TRIALS_IN_A_TRACE, traced.study.trials)
    return dataclasses.replace(traced, suites=[suite]).replace(
      tasks=stored.get("tasks", traced.study.tasks),
      trials=stored.get("trials", trials),
      shard=None,
    )

  def run(
    self,
    opened: opening.OpenedStudy,
    sweeps: Sequence[opening.OpenedStudy],
    report: job.Report | None,
  ) -> None:
    """Measures what the folder lacks, and rolls out the strongest places."""
    path = opened.study.folder
    stored = _open(path).manifest.get("settings", {})
    opened = opened.replace(windows=["all"], heads=["all"], controls=False)
    plan, mapper = self._plan(opened, stored)
    (actor,) = plan.actors.values()
    with files.locked("output_dir", path):
      folder = _open(path)
      seen = self._observations(folder, plan, mapper, opened.study.batch_size)
      table = mapper.measure(
        actor,
        _queries(seen, plan, mapper),
        baseline_frames.episodes_of(seen["moment"]),
        path / PRODUCTS,
      )
      _store(folder, table, actor)
      if table is not None and self.confirm:
        tasks = list(plan.suites[0].tasks)
        self._confirm(
          opened.replace(tasks=tasks), folder, mapper, table, report
        )
      page.publish(
        path,
        f"Which layers and tokens carry a difference ({path.name})",
        self.folder_report(path),
      )

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`. Nothing can be confirmed without a simulator."""
    _require_sites(opened.description)
    named = self.compared or _USUAL
    recipient, donor = (
      questions.other_instruction(opened) if one == instructions.NEXT else one
      for one in named
    )
    questions.refuse_simulated([recipient, donor])
    mapper = self._mapper(recipient, donor, opened.resources)
    frames, path = opened.sample.frames, opened.study.folder / KIND
    queries = [
      opened.query(row, mapper.recipient) for row in range(len(frames))
    ]
    episodes = np.array([frame.episode for frame in frames])

    def work() -> None:
      folder = _open(path)
      (path / MAP).unlink(missing_ok=True)
      folder.manifest |= opened.facts() | {"compared": list(named)}
      folder.save()
      numbers = np.unique(episodes, return_inverse=True)[1]
      table = mapper.measure(opened.actor, queries, numbers, path / PRODUCTS)
      _store(folder, table, opened.actor)

    return work

  @classmethod
  def folder_report(cls, path: pathlib.Path) -> page.Content:
    """See `base.Probe`."""
    manifest = _open(path).manifest
    if manifest.get("has_no_difference"):
      return sections.no_difference(manifest)
    if not (path / MAP).exists():
      return page.Content(
        [], [f"The patching map in {path.name} is unfinished."]
      )
    table = result_tables.read(
      path / MAP, columns=sections.COLUMNS, text_columns=["role", "head"]
    )
    rollouts = None
    if manifest.get("confirmed"):
      rollouts = run_lib.Run(store.read(path / ROLLOUTS))
    return sections.content(table, manifest, rollouts)

  def _mapper(
    self,
    recipient: labels.Spec,
    donor: labels.Spec,
    resources: interventions_base.Resources,
  ) -> mapping.Mapper:
    description = resources.description
    sites_lib.check(self.sites, description.sites)
    cells = mapping.places(
      description.stack, self.sites, self.roles, each_head=self.each_head
    )
    return mapping.Mapper(recipient, donor, cells, resources)

  def _plan(
    self, opened: opening.OpenedStudy, stored: dict[str, Any]
  ) -> tuple[plan_lib.Plan, mapping.Mapper]:
    """Plans the baseline in those tasks that both conditions apply to."""
    recipient, donor = self.compared or _USUAL
    both = planning.prepare(
      opened.replace(conditions=[recipient, donor]), stored
    )
    mapper, (part,) = (
      self._mapper(recipient, donor, both.resources),
      both.suites,
    )
    tasks = [
      task
      for task in part.tasks
      if all(one.applies_to(part.name, task) for one in both.conditions)
    ]
    if not tasks:
      raise errors.UserError(
        f"{recipient} and {donor} share no task. Name two that do."
      )
    if any(spec.changes_scene for _, spec in both.edited_tasks(part, tasks)):
      raise errors.UserError(
        f"{recipient} changes the scene, and both conditions must see the same "
        "frame. Choose an edit of the instruction alone."
      )
    needs_masks = any(one.needs_instance_masks for one in both.conditions)
    recorded = baseline_frames.WithMasks() if needs_masks else "baseline"
    baseline = opened.replace(conditions=[recorded], tasks=tasks)
    return planning.prepare(baseline, stored), mapper

  def _observations(
    self,
    folder: folder_lib.Folder,
    plan: plan_lib.Plan,
    mapper: mapping.Mapper,
    slots: int | None,
  ) -> baseline_frames.Arrays:
    """Returns the folder's observations, which are recorded if it has none."""
    file = folder.path / baseline_frames.FILE
    compared = [mapper.recipient.label, mapper.donor.label]
    settings = baseline_frames.settings(plan, self.episode_frames)
    settings["conditions"] = compared
    if file.exists():
      baseline_frames.refuse_changes(folder, settings)
      return artifacts.read_arrays(file)
    for stale in (MAP, PRODUCTS):
      (folder.path / stale).unlink(missing_ok=True)
    folder.manifest |= {
      "settings": settings,
      "origins": plan.origins,
      "versions": host.versions(),
      "compared": compared,
    }
    folder.save()
    seen = baseline_frames.observe(plan, self.episode_frames, slots)
    files.write_arrays(file, seen, compressed=True)
    return seen

  def _confirm(
    self,
    opened: opening.OpenedStudy,
    folder: folder_lib.Folder,
    mapper: mapping.Mapper,
    table: pandas.DataFrame,
    report: job.Report | None,
  ) -> None:
    strongest = sections.strongest(table, self.confirm)
    cells = [list(mapper.specs)[row] for row in strongest.index]
    if not cells:
      return
    specs = [mapper.specs[cell] for cell in cells]
    sweep = opened.replace(
      conditions=["baseline", *(self.compared or _USUAL), *specs],
      output_dir=folder.path / ROLLOUTS,
    )
    job.run(sweep, report=report)
    folder.manifest["confirmed"] = strongest["condition"].tolist()
    folder.save()


def _open(path: pathlib.Path) -> folder_lib.Folder:
  return folder_lib.open_folder(
    path,
    KIND,
    FORMAT_VERSION,
    fields=("settings", "origins", "versions", "compared"),
    outputs=("*.csv", "*.html", "*.npz"),
  )


def _require_sites(description: policy_lib.Description) -> None:
  if not description.sites:
    raise base.NotApplicableError("the policy declares no sites")


def _queries(
  seen: baseline_frames.Arrays, plan: plan_lib.Plan, mapper: mapping.Mapper
) -> list[querying.Query]:
  """Gives each frame the instruction that each condition's task would have."""
  queries, suite = [], plan.suites[0].suite
  for query in baseline_frames.queries(seen, plan):
    task, trial, _ = query.noise_seed[-3:].tolist()
    own, donors = (
      (condition.task_spec(suite, task, trial) or suite.tasks[task]).instruction
      for condition in (mapper.recipient, mapper.donor)
    )
    frame = query.frame.replace(instruction=own)
    queries.append(query.replace(frame=frame, donor_instruction=donors))
  return queries


def _store(
  folder: folder_lib.Folder, table: pandas.DataFrame | None, actor: acting.Actor
) -> None:
  # A rerun patches only what is new, so the earlier notes are kept.
  notes = set(folder.manifest.get("notes", ())).union(*actor.left_out.values())
  folder.manifest |= {
    "notes": sorted(notes),
    "has_no_difference": table is None,
    "confirmed": [],
  }
  folder.save()
  if table is not None:
    lists.write(folder.path / MAP, table)
