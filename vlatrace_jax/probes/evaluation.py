"""Success with no intervention, task by task, and the kinds of failure."""

import collections
from collections.abc import Sequence
import dataclasses

import pandas

from vlatrace_jax import failures
from vlatrace_jax.probes import base
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import outcomes
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.storage import store

BASELINE = run_lib.BASELINE

_COLUMNS = "condition suite failure episodes share share_low share_high"
_RULES = (
  "Each failed episode gets the first of these kinds that fits. It finished "
  "only part if one of several goals holds at the end. It touched nothing if "
  "the gripper met no object. It went for the wrong object if it touched none "
  "that the task names, or lifted only another. It never lifted the object if "
  f"that did not rise by {100 * failures.LIFT_METRES:g} cm in the gripper. "
  "After a lift, it never let go, or dropped the object if that fell by "
  f"{100 * failures.FALL_METRES:g} cm, or else put it in the wrong place. The "
  "kind is unknown if the simulator, or an earlier release, kept too little."
)


@dataclasses.dataclass(frozen=True)
class Evaluation(base.Probe):
  """Measures success with no intervention, and says how episodes fail."""

  is_traced = False
  table_names = ("failures",)
  printed_tables = ("success", "success_by_task")

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    rows = []
    for cell, entries in run.cells.items():
      total, counts = len(run_lib.without_errors(entries)), _kinds(entries)
      for kind in filter(counts.get, failures.KINDS):
        share = run_lib.rate_with_interval(
          counts[kind], total, is_sequential=run.is_sequential(*cell)
        )
        rows.append((*cell, kind, counts[kind], *share))
    return {"failures": pandas.DataFrame(rows, columns=_COLUMNS.split())}

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`."""
    sections = []
    if suites := [suite for label, suite in run.cells if label == BASELINE]:
      sections.append(_baseline_section(run, suites))
    if set(tables["failures"]["failure"]) - {failures.UNKNOWN}:
      blocks: list[page.Block] = [_RULES, _kinds_table(run)]
      sections.append(
        page.Section("Kinds of failure", blocks, stage=page.OUTCOMES)
      )
    return sections


def _kinds(entries: Sequence[store.Entry]) -> collections.Counter[str]:
  return collections.Counter(
    entry.failure_kind for entry in entries if entry.outcome == "failure"
  )


def _baseline_section(run: run_lib.Run, suites: list[str]) -> page.Section:
  by_task = [["suite", "task", "instruction", "success", "failures"]]
  bars: dict[str, list[outcomes.Bar]] = {}
  sentences = []
  for suite in suites:
    entries = run_lib.without_errors(run.cells[BASELINE, suite])
    groups = run_lib.group_by_task(entries)
    for task, episodes in groups.items():
      successes = sum(map(run_lib.succeeded, episodes))
      rate, low, high = run_lib.rate_with_interval(
        successes,
        len(episodes),
        is_sequential=run.is_sequential(BASELINE, suite),
      )
      instruction = run.task(suite, task).get("instruction", "")
      kinds = [
        f"{failures.KINDS[kind]} ({count})"
        for kind, count in _kinds(episodes).most_common()
      ]
      success = (
        f"{wording.percent(rate, low, high)} {successes}/{len(episodes)}"
      )
      by_task.append([suite, str(task), instruction, success, ", ".join(kinds)])
      title = f"{task}: {instruction}" if instruction else f"task {task}"
      bars.setdefault(suite, []).append(
        outcomes.Bar(title, episodes, (low, high))
      )
    sentences.append(_finding(run, suite, entries))
  caption = "Success with no intervention, its 95% interval and the counts."
  blocks: list[page.Block] = [
    *outcomes.figures(
      "success_by_task", "How each task's episodes ended.", bars
    ),
    comparisons.rates(run, [BASELINE], "success", caption, folded=False),
    page.Table("success_by_task", "The same for each task.", by_task),
  ]
  return page.Section("The baseline", blocks, sentences, stage=page.OUTCOMES)


def _finding(run: run_lib.Run, suite: str, entries: list[store.Entry]) -> str:
  row = run.rates[BASELINE, suite]
  if not entries:
    return f"On {suite}, every episode ended in an error."
  where = suite
  if run.task(suite, entries[0].task).get("goals"):
    where += ", which gives familiar scenes new instructions"
  sentences = [
    f"On {where}, it succeeds in {row.successes} of {row.episodes} episodes: "
    f"{wording.percent(row.rate, row.ci_low, row.ci_high)}."
  ]
  by_task = {
    task: list(map(run_lib.succeeded, episodes))
    for task, episodes in run_lib.group_by_task(entries).items()
  }
  if spread := findings.how_tasks_differ(run, suite, by_task):
    sentences.append(f"Tasks disagree, {spread}.")
  return " ".join([*sentences, findings.how_it_fails(entries)]).strip()


def _kinds_table(run: run_lib.Run) -> page.Table:
  counts = {cell: _kinds(entries) for cell, entries in run.cells.items()}
  present = [
    kind
    for kind in failures.KINDS
    if any(kind in one for one in counts.values())
  ]
  headings = [
    "condition",
    "suite",
    "succeeded",
    *map(failures.KINDS.__getitem__, present),
  ]
  rows = [headings] + [
    [
      *cell,
      f"{run.rates[cell].successes}/{run.rates[cell].episodes}",
      *(str(counts[cell][kind] or "") for kind in present),
    ]
    for cell in run.cells
  ]
  caption = "How many of each condition's episodes failed in each way."
  return page.Table("failure_kinds", caption, rows)
