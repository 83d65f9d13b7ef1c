"""Edits of the instruction and the layout, scored on both goals."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
import functools
import logging
import math
from typing import Any

from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.interventions import edit_ids
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.interventions import editing
from vlatrace_jax.probes import base
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import bars
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.storage import store

# The heading of each rate, by its column.
_RATES = {"unedited": "unedited", "old": "old goal", "new": "new goal"}
_REACTIONS = (_FOLLOWS, _IGNORES, _NEITHER, _COPES, _FAILS, _UNSCORED) = (
  "It mostly reaches the new goal after these edits",
  "It mostly keeps to the old goal after these edits",
  "It mostly reaches neither goal, and the new one only this often",
  "It mostly still succeeds after these edits, which keep the goal",
  "It mostly fails after these edits, which keep the goal",
  "Where no new goal can be scored, it still reaches the old one this often",
)
_SCORING = (
  "An edited episode goes on until both goals have held or its steps run out, "
  "so each rate is what a run with that goal alone would give."
)
_SERVED_SCORING = (
  "The client's simulator scores only the task's own goal, so these rates show "
  "whether the policy still does the old task when it is told something else."
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Edits(base.Probe):
  """Edits instructions or layouts, and scores both the old goal and the new."""

  kinds = ("edit",)
  table_names = ("edit_rates",)
  printed_tables = ("edits",)
  tabletop_suites = ("tabletop_goal",)
  libero_suites = ("libero_10",)

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """Runs every edit of the list, in the suites and tasks that it names."""
    if not study.suites and study.edits:
      names = [edit.suite for edit in edit_lists.read_or_built_in(study.edits)]
      if all(names):
        study = study.replace(suites=list(dict.fromkeys(names)))
    completed = super().with_defaults(study)
    if study.conditions:
      return completed
    suites = opening.open_suites(completed)
    labels, tasks = _listed_edits(study, suites)
    if not labels:
      raise errors.UserError(
        f"No edit of {study.edits or 'the built-in list'} is for these tasks "
        f"of {', '.join(completed.suites)}. Change {errors.option('suite')} or "
        f"{errors.option('tasks')}, or give {errors.option('edits')}."
      )
    # Task numbers hold for every suite, so each suite must have them all.
    if max(tasks) < min(len(suite.tasks) for suite in suites):
      completed = completed.replace(tasks=tasks)
    return completed.replace(conditions=["baseline", *labels])

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """See `base.Probe`."""
    base.require_described_objects(traced)
    labels, _ = _listed_edits(traced.study, traced.suites)
    if not labels:
      raise base.NotApplicableError(
        f"no edit is for these tasks; see {errors.option('edits')}"
      )
    return super().for_trace(traced).replace(conditions=["baseline", *labels])

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    return questions.instructions(opened)

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    labels = run.labels(*cls.kinds)
    rows = [
      row
      for label, suite in run.cells
      if label in labels
      for row in _rate_rows(run, label, suite)
    ]
    return {"edit_rates": pandas.DataFrame(rows)} if rows else {}

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`."""
    if "edit_rates" not in tables:
      return []
    records = tables["edit_rates"].to_dict("records")
    scoring = _SERVED_SCORING if provenance.is_served(run) else _SCORING
    blocks: list[page.Block] = [
      f"{scoring} Unedited is the baseline on the same starts.",
      page.Figure(
        "edits",
        "How often each goal is reached under each edit, with 95% intervals.",
        functools.partial(_figure, records),
      ),
      _lay_out(run, records),
    ]
    return [
      page.Section(
        "Changing the instruction or the scene",
        blocks,
        findings=_findings(run, records),
        about="An edit changes a task's instruction, or the scene's objects.",
        stage=page.BEHAVIOUR,
      )
    ]


def _listed_edits(
  study: study_lib.Study, suites: Sequence[env.Suite]
) -> tuple[list[str], list[int]]:
  """Returns a label for each edit of the chosen tasks, and those tasks."""
  edits = edit_lists.read_or_built_in(study.edits)
  if study.edits:
    editing.leave_out_other_suites(edits, suites)
  ids = {edit.id for edit in edits}
  stored = store.read_manifest(study.folder).conditions
  labels, all_tasks = [], set()
  for name, edited in editing.resolve(edits, suites).items():
    tasks = {task for _, task in edited}
    if study.tasks is not None:
      tasks &= set(study.tasks)
    if tasks:
      labels.append(edit_ids.label(name, ids, stored))
      all_tasks |= tasks
    elif study.edits:
      _log.warning(
        "The edit %s is left out: %s lacks its tasks.",
        name,
        errors.option("tasks"),
      )
  return labels, sorted(all_tasks)


def _rate_rows(
  run: run_lib.Run, label: str, suite: str
) -> list[dict[str, Any]]:
  """Returns a row of `edit_rates.csv` for each task of a cell."""
  edits = run.manifest.edits[run.manifest.conditions[label]][suite]
  baselines = run_lib.group_by_task(
    baseline for baseline, _ in run.pairs(label, suite)
  )
  rate = functools.partial(
    bars.rate,
    is_sequential=run.is_sequential(label, suite)
    or (bool(baselines) and run.are_pairs_sequential(label, suite)),
  )
  rows = []
  for task, entries in run_lib.group_by_task(run.cells[label, suite]).items():
    edit, episodes = edits[str(task)], run_lib.without_errors(entries)
    goals = edit["goals"]
    unedited = [run_lib.succeeded(entry) for entry in baselines.get(task, [])]
    old = [editing.OLD in (entry.reached or ()) for entry in episodes]
    new = [editing.NEW in (entry.reached or ()) for entry in episodes]
    touched_first = _touched_first(episodes)
    if provenance.is_served(run):  # A client reports only the task's success.
      old = [run_lib.succeeded(entry) for entry in episodes]
      touched_first = "not known"
    rows.append(
      {
        "condition": label,
        "suite": suite,
        "task": task,
        "edit": _described(edit, run.task(suite, task)["instruction"]),
        "episodes": len(episodes),
        "errors": len(entries) - len(episodes),
        **rate("unedited", unedited),
        **rate("old", old),
        **rate("new", new if editing.NEW in goals else []),
        "same_goal": goals.get(editing.NEW) == goals[editing.OLD],
        "touched_first": touched_first,
        "remark": edit["remark"],
      }
    )
  return rows


def _lay_out(
  run: run_lib.Run, records: Sequence[Mapping[Any, Any]]
) -> page.Table:
  rows = [["condition", "task", "edit", *_RATES.values(), "touched first"]]
  anchors = {}
  for record in records:
    label, suite = record["condition"], record["suite"]
    if (label, suite) in run.drops:
      anchors[len(rows), 0] = comparisons.anchor(run, label, suite)
    description = record["edit"]
    if record["errors"]:
      description += f" ({record['errors']} starts unplayable)"
    rows.append(
      [
        label,
        f"{suite} {record['task']}",
        description,
        *(bars.text(record, name) for name in _RATES),
        record["touched_first"],
      ]
    )
  caption = "Success under each edit."
  return page.Table("edits", caption, rows, anchors=anchors)


def _described(edit: Mapping[str, Any], original: str) -> str:
  parts = [edit["instruction"]] if edit["instruction"] != original else []
  for change in edit["changes"]:
    how = {
      "move": f" by ({change['offset'][0]:g}, {change['offset'][1]:g}) m",
      "swap": f" and {change['other']}",
      "recolour": f" {change['colour']}",
    }
    parts.append(
      f"{change['kind']} {change['thing']}{how.get(change['kind'], '')}"
    )
  return "; ".join(parts)


def _touched_first(entries: Sequence[store.Entry]) -> str:
  def first(touched: Mapping[str, int]) -> str:
    earliest = min(touched.values(), default=0)
    names = [name for name, step in touched.items() if step == earliest]
    return " and ".join(names) or "nothing"

  counts = collections.Counter(first(entry.touched or {}) for entry in entries)
  return ", ".join(f"{name} ({count})" for name, count in counts.most_common())


def _figure(records: Sequence[Mapping[Any, Any]]) -> figure_lib.Figure:
  names = [f"{row['condition']}, task {row['task']}" for row in records]
  return bars.figure(names, records, {"success": _RATES})


def _findings(
  run: run_lib.Run, records: Sequence[Mapping[Any, Any]]
) -> list[str]:
  """Names every edit under what at least half its episodes did."""
  named = collections.defaultdict(list)
  for row in records:
    if row["episodes"]:
      group, goal = _reaction(row)
      reached = round(row[goal] * row["episodes"])
      named[group].append(
        f'"{row["edit"]}" ({row["condition"]} on task {row["task"]}, {reached} '
        f"of {row['episodes']})"
      )
  sentences = [
    f"{group}: {'; '.join(named[group])}."
    for group in _REACTIONS
    if group in named
  ]
  with_new_goal = [
    len(named[group]) for group in (_FOLLOWS, _IGNORES, _NEITHER)
  ]
  if 0 < with_new_goal[0] < sum(with_new_goal):
    sentences.insert(
      0,
      f"Edits disagree: of {sum(with_new_goal)} that ask for another goal, it "
      f"follows {with_new_goal[0]}.",
    )
  labels = {row["condition"] for row in records}
  return [*sentences, *findings.of_decided(run, labels)]


def _reaction(row: Mapping[Any, Any]) -> tuple[str, str]:
  """Returns one of `_REACTIONS`, and the goal that it counts."""
  if math.isnan(row["new"]):
    return _UNSCORED, "old"
  if row["same_goal"]:
    return (_COPES if row["new"] >= 0.5 else _FAILS), "new"
  if row["new"] >= 0.5:
    return _FOLLOWS, "new"
  return (_IGNORES, "old") if row["old"] >= 0.5 else (_NEITHER, "new")
