"""The report's section on counterfactual instructions, and on guidance."""

from collections.abc import Mapping, Sequence
import functools
from typing import Any

import pandas

from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes import masks
from vlatrace_jax.report import bars
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.storage import store

MEASURES = [
  f"{measure}_{label}"
  for measure in ("grounding", "success")
  for label in (task_lib.FAITHFUL, task_lib.BIASED)
]
ALL, MEAN = "all", "mean of four suites"

_HEADLINE = [f"libero_cf_{it}" for it in ("spatial", "object", "long", "ood")]
KINDS = ("guidance", "vision_only", "language_only")

_Goals = Mapping[str, Mapping[str, str]]


def tables(run: run_lib.Run) -> dict[str, pandas.DataFrame]:
  """Returns `counterfactual.csv` and `predicates.csv`, if they have rows."""
  rows: list[dict[str, Any]] = []
  predicates = []
  for (label, suite), entries in run.cells.items():
    if "edit" in labels_lib.kinds_in(label):  # It has goals of its own.
      continue
    cell, pooled = {"condition": label, "suite": suite}, []
    for task, played in run_lib.group_by_task(run_lib.judged(entries)).items():
      if goals := _goals(run, suite, task):
        pooled += (scores := [_score(entry, goals) for entry in played])
        rows.append(cell | {"task": str(task)} | _rates(scores))
        predicates += [
          cell
          | {"task": task, "trial": it.trial, "predicate": name}
          | {"label": goal["label"], "held": name in it.reached}
          | {"touched": goal["subject"] in it.touched}
          for it in played
          for name, goal in goals.items()
        ]
    rows += [cell | {"task": ALL} | _rates(pooled)] if pooled else []
  if not rows:
    return {}
  for label in dict.fromkeys(row["condition"] for row in rows):
    four = [
      row
      for row in rows
      if (row["condition"], row["task"]) == (label, ALL)
      and row["suite"] in _HEADLINE
    ]
    if len(four) == len(_HEADLINE):
      means = {name: sum(it[name] for it in four) / 4 for name in MEASURES}
      means["episodes"] = sum(it["episodes"] for it in four)
      rows.append({"condition": label, "suite": MEAN, "task": ALL} | means)
  return {
    "counterfactual": pandas.DataFrame(rows),
    "predicates": pandas.DataFrame(predicates),
  }


def sections(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> list[page.Section]:
  """Returns those that the run has suites or conditions for."""
  blocks: list[page.Block] = []
  findings, title = [], "Language controls and guidance"
  if "counterfactual" in found:
    title = "Counterfactual instructions"
    records = found["counterfactual"].to_dict("records")
    pooled = [row for row in records if row["task"] == ALL]
    blocks += _counterfactual(run, records, pooled)
    usual = [row for row in pooled if row["condition"] == run_lib.BASELINE]
    findings = [
      f"Given a new instruction in a familiar scene ({row['suite']}), the "
      f"policy touches the instructed object in {bars.text(row, MEASURES[0])} "
      f"of episodes and the trained one in {bars.text(row, MEASURES[1])}. It "
      f"completes the new task in {bars.text(row, MEASURES[2])}."
      for row in usual[-1:]
    ]
  labels = [it for it in run.labels(*KINDS) if not labels_lib.curve_point(it)]
  if labels:
    caption = "Success at what the instruction asks."
    blocks += [
      comparisons.rates(run, labels, "controls", caption, folded=bool(blocks)),
      *comparisons.drops(run, labels, "control_drops", folded=False),
    ]
  guided = run.labels("guidance")
  rows = [row for (label, _), row in run.drops.items() if label in guided]
  findings += wording.overall(rows, "Guidance")
  panels = comparisons.panels(run, labels)
  section = page.Section(title, blocks, findings, panels, masks.STAGE)
  return [section] if blocks else []


def _counterfactual(
  run: run_lib.Run,
  records: Sequence[Mapping[Any, Any]],
  pooled: Sequence[Mapping[Any, Any]],
) -> list[page.Block]:
  def table(rows: Sequence[Mapping[Any, Any]], *keys: str) -> list[list[str]]:
    return [[*keys, *(it.replace("_", ", ") for it in MEASURES)]] + [
      [*(row[key] for key in keys), *(bars.text(row, it) for it in MEASURES)]
      for row in rows
    ]

  whose = "LIBERO-CF's labels are model-labelled by this project."
  if run.manifest.labels:
    whose = (
      "These rates follow your labels where you gave any; the outcomes "
      "elsewhere in this report follow the built-in ones."
    )
  shared = [
    f"{row['suite']} task {row['task']}"
    for row in records
    if row["task"] != ALL and _is_shared(_goals(run, row["suite"], row["task"]))
  ]
  panels = {
    measure: {
      f"{measure}_{it}": it for it in (task_lib.FAITHFUL, task_lib.BIASED)
    }
    for measure in ("grounding", "success")
  }
  names = [f"{row['suite']}: {row['condition']}" for row in pooled]
  return [
    "Grounding is the gripper's touch of an object at any step. Faithful is "
    "the instructed object or goal, and biased the one that this scene was "
    "trained with. An episode ends when any of its task's predicates holds. "
    + whose
    + "".join(
      f" In {it} both are one object, so touch cannot tell them apart."
      for it in dict.fromkeys(shared)
    ),
    page.Table(
      "counterfactual",
      "Pooled over each suite's episodes, with 95% intervals.",
      table(pooled, "condition", "suite"),
    ),
    page.Figure(
      "counterfactual",
      "The same rates.",
      functools.partial(bars.figure, names, pooled, panels),
    ),
    page.Table(
      "counterfactual_tasks",
      "Each task",
      table(records, "condition", "suite", "task"),
      folded=True,
    ),
  ]


def _goals(run: run_lib.Run, suite: str, task: int) -> _Goals:
  own = run.manifest.labels.get(suite, {}).get(str(task), {})
  return {
    name: goal | {"label": own.get(name, goal["label"])}
    for name, goal in run.task(suite, task).get("goals", {}).items()
  }


def _subjects(goals: _Goals) -> tuple[set[str], set[str]]:
  faithful, biased = (
    {goal["subject"] for goal in goals.values() if goal["label"] == label}
    for label in (task_lib.FAITHFUL, task_lib.BIASED)
  )
  # Touching the instructed object is no bias, where there is another to touch.
  return faithful, biased - faithful or biased


def _is_shared(goals: _Goals) -> bool:
  return bool(set.intersection(*_subjects(goals)))


def _score(entry: store.Entry, goals: _Goals) -> dict[str, bool]:
  touched = [not it.isdisjoint(entry.touched or ()) for it in _subjects(goals)]
  labels = {goals[name]["label"] for name in entry.reached or ()}
  held = [task_lib.FAITHFUL in labels, task_lib.BIASED in labels]
  return dict(zip(MEASURES, touched + held, strict=True))


def _rates(scores: Sequence[Mapping[str, bool]]) -> dict[str, Any]:
  rates: dict[str, Any] = {"episodes": len(scores)}
  for name in MEASURES:
    rates |= bars.rate(name, [score[name] for score in scores], bool)
  return rates
