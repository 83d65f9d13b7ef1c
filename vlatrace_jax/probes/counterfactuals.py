"""New instructions in familiar scenes, with controls and guidance."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import os
from typing import Any

import pandas

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.probes import base
from vlatrace_jax.report import bars
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.storage import store

MEASURES = (
  "grounding_faithful",
  "grounding_biased",
  "success_faithful",
  "success_biased",
)
ALL, MEAN = "all", "mean of four suites"

_ABOUT = (
  "A counterfactual task asks for something else in a scene that the policy "
  "was trained on. A policy that goes by the scene does the trained task "
  "anyway."
)
_CONTROLS = ("vision_only", "language_only")
# LIBERO-CF's headline figure is the mean of these.
_HEADLINE_SUITES = (
  "libero_cf_spatial",
  "libero_cf_object",
  "libero_cf_long",
  "libero_cf_ood",
)

# The `label` and `subject` of each of a task's goals, by the goal's name.
_Goals = Mapping[str, Mapping[str, str]]
_Row = Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class Counterfactuals(base.Probe):
  """Gives a familiar scene another instruction: LIBERO-CF's test.

  Attributes:
    guidance: Weights of Counterfactual Action Guidance to add as conditions.
    counterfactual_suite: Its suites in a trace.
  """

  guidance: Sequence[str] = ()
  counterfactual_suite: Sequence[str] = ()

  kinds = ("guidance", *_CONTROLS)
  table_names = ("counterfactual", "predicates")
  printed_tables = ("counterfactual", "controls")
  tabletop_suites = ("tabletop_cf",)
  libero_suites = _HEADLINE_SUITES

  def conditions(self, study: study_lib.Study) -> list[str]:
    """See `base.Probe`."""
    return [*_CONTROLS, *self._guided(study)]

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """Adds the guidance weights to the user's own conditions too."""
    if study.conditions:
      study = study.replace(
        conditions=[*study.conditions, *self._guided(study)]
      )
    if not study.suites and not opening.is_tabletop_model(study.checkpoint):
      # The suites that a model was trained for have no counterfactual tasks.
      study = study.replace(suites=self.libero_suites)
    return super().with_defaults(study)

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """Takes the trace's second checkpoint and labels, in suites of its own."""
    study, names = traced.study, self.counterfactual_suite
    if not names and opening.is_tabletop_model(study.checkpoint):
      names = self.tabletop_suites
    elif not names:
      root = study.suite_options.get("libero_cf_root")
      if not (root or os.getenv("LIBERO_CF_ROOT")):
        raise base.NotApplicableError(
          f"it needs {errors.option('libero_cf_root')}"
        )
      names = self.libero_suites
    return traced.with_suites(names).replace(
      conditions=["baseline", *self.conditions(study)],
      windows=["all"],
      heads=["all"],
      videos=0,
    )

  def _guided(self, study: study_lib.Study) -> list[str]:
    name = "guidance_va" if study.second_checkpoint else "guidance"
    return [f"{name}={weight}" for weight in self.guidance]

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    rates: list[dict[str, Any]] = []
    predicates: list[dict[str, Any]] = []
    for (label, suite), entries in run.cells.items():
      if run.manifest.conditions[label] in run.manifest.edits:
        continue  # An edited task has goals of its own.
      cell = {"condition": label, "suite": suite}
      suite_scores, is_sequential = [], run.is_sequential(label, suite)
      by_task = run_lib.group_by_task(run_lib.without_errors(entries))
      for task, episodes in by_task.items():
        if goals := _goals(run, suite, task):
          scores = [_score(entry, goals) for entry in episodes]
          suite_scores += scores
          rates.append(
            cell | {"task": str(task)} | _rates(scores, is_sequential)
          )
          predicates += [cell | row for row in _predicate_rows(episodes, goals)]
      if suite_scores:
        rates.append(cell | {"task": ALL} | _rates(suite_scores, is_sequential))
    if not rates:
      return {}
    return {
      "counterfactual": pandas.DataFrame(rates + _headline_means(rates)),
      "predicates": pandas.DataFrame(predicates),
    }

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`."""
    blocks: list[page.Block] = []
    sentences, title = [], "Language controls and guidance"
    if "counterfactual" in tables:
      title = "New instructions in familiar scenes"
      rows = tables["counterfactual"].to_dict("records")
      blocks += _counterfactual_blocks(run, rows)
      sentences += _baseline_finding(rows)
    labels = run.labels(*cls.kinds, windowed=False)
    if labels:
      caption = "Success at what the instruction asks."
      blocks += comparisons.blocks(
        run, labels, "controls", caption, drops_name="control_drops"
      )
    if not blocks:
      return []
    sentences += findings.of_conditions(run, labels, evidence="controls")
    return [
      page.Section(
        title,
        blocks,
        findings=sentences,
        about=_ABOUT if "counterfactual" in tables else "",
        stage=page.BEHAVIOUR,
      )
    ]


def _goals(run: run_lib.Run, suite: str, task: int) -> _Goals:
  """Returns a task's goals, with the user's own labels where there are any."""
  own_labels = run.manifest.labels.get(suite, {}).get(str(task), {})
  return {
    name: goal | {"label": own_labels.get(name, goal["label"])}
    for name, goal in run.task(suite, task).get("goals", {}).items()
  }


def _subjects(goals: _Goals) -> tuple[set[str], set[str]]:
  """Returns the objects whose touch is faithful, and those that are biased."""
  faithful, biased = (
    {goal["subject"] for goal in goals.values() if goal["label"] == label}
    for label in (task_lib.FAITHFUL, task_lib.BIASED)
  )
  # Touching the instructed object is no bias, where there is another to touch.
  return faithful, biased - faithful or biased


def _score(entry: store.Entry, goals: _Goals) -> dict[str, bool]:
  faithful, biased = _subjects(goals)
  reached = {goals[name]["label"] for name in entry.reached or ()}
  return {
    "grounding_faithful": not faithful.isdisjoint(entry.touched or ()),
    "grounding_biased": not biased.isdisjoint(entry.touched or ()),
    "success_faithful": task_lib.FAITHFUL in reached,
    "success_biased": task_lib.BIASED in reached,
  }


def _rates(
  scores: Sequence[Mapping[str, bool]], is_sequential: bool
) -> dict[str, Any]:
  rates: dict[str, Any] = {"episodes": len(scores)}
  for measure in MEASURES:
    outcomes = [score[measure] for score in scores]
    rates |= bars.rate(measure, outcomes, is_sequential=is_sequential)
  return rates


def _predicate_rows(
  episodes: Sequence[store.Entry], goals: _Goals
) -> list[dict[str, Any]]:
  return [
    {
      "task": entry.task,
      "trial": entry.trial,
      "predicate": name,
      "label": goal["label"],
      "held": name in (entry.reached or ()),
      "touched": goal["subject"] in (entry.touched or ()),
    }
    for entry in episodes
    for name, goal in goals.items()
  ]


def _headline_means(rates: Sequence[_Row]) -> list[dict[str, Any]]:
  """Returns a row for each condition that ran in all the headline suites."""
  means = []
  for label in dict.fromkeys(row["condition"] for row in rates):
    rows = [
      row
      for row in rates
      if (row["condition"], row["task"]) == (label, ALL)
      and row["suite"] in _HEADLINE_SUITES
    ]
    if len(rows) == len(_HEADLINE_SUITES):
      mean = {"condition": label, "suite": MEAN, "task": ALL}
      for measure in MEASURES:
        mean[measure] = sum(row[measure] for row in rows) / len(rows)
      means.append(mean | {"episodes": sum(row["episodes"] for row in rows)})
  return means


def _baseline_finding(rows: Sequence[_Row]) -> list[str]:
  pooled = [
    row
    for row in rows
    if (row["condition"], row["task"]) == (run_lib.BASELINE, ALL)
  ]
  if not pooled:
    return []
  row = pooled[-1]  # The mean of the suites, if there is one.
  return [
    f"Given a new instruction in a familiar scene ({row['suite']}), the policy "
    "touches the instructed object in "
    f"{bars.text(row, 'grounding_faithful')} of episodes and the trained one "
    f"in {bars.text(row, 'grounding_biased')}. It completes the new task in "
    f"{bars.text(row, 'success_faithful')}."
  ]


def _counterfactual_blocks(
  run: run_lib.Run, rows: Sequence[_Row]
) -> list[page.Block]:
  pooled = [row for row in rows if row["task"] == ALL]
  panels = {
    measure: {
      f"{measure}_{label}": label
      for label in (task_lib.FAITHFUL, task_lib.BIASED)
    }
    for measure in ("grounding", "success")
  }
  names = [f"{row['suite']}: {row['condition']}" for row in pooled]
  return [
    _method(run, rows),
    page.Table(
      "counterfactual",
      "Pooled over each suite's episodes, with 95% intervals.",
      _lay_out(pooled, ["condition", "suite"]),
    ),
    page.Figure(
      "counterfactual",
      "Touches (grounding) and successes, with 95% intervals.",
      functools.partial(bars.figure, names, pooled, panels),
    ),
    page.Table(
      "counterfactual_tasks",
      "The same for each task.",
      _lay_out(rows, ["condition", "suite", "task"]),
      folded=True,
    ),
  ]


def _method(run: run_lib.Run, rows: Sequence[_Row]) -> str:
  sentences = [
    "Grounding is the gripper's touch of an object at any step. Faithful is "
    "the instructed object or goal, and biased the one that this scene was "
    "trained with. An episode ends when any of its task's predicates holds."
  ]
  if run.manifest.labels:
    sentences.append(
      "These rates follow your labels where you gave any; the outcomes "
      "elsewhere in this report follow the built-in ones."
    )
  else:
    sentences.append("LIBERO-CF's labels are model-labelled by this project.")
  tasks = [(row["suite"], row["task"]) for row in rows if row["task"] != ALL]
  for suite, task in dict.fromkeys(tasks):
    faithful, biased = _subjects(_goals(run, suite, task))
    if faithful & biased:
      sentences.append(
        f"In {suite} task {task} both are one object, so touch cannot tell "
        "them apart."
      )
  return " ".join(sentences)


def _lay_out(rows: Sequence[_Row], keys: Sequence[str]) -> list[list[str]]:
  headings = [*keys, *(measure.replace("_", ", ") for measure in MEASURES)]
  return [headings] + [
    [row[key] for key in keys]
    + [bars.text(row, measure) for measure in MEASURES]
    for row in rows
  ]
