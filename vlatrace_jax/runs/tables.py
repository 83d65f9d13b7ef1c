"""The tables of a run folder, and what must be said beside them."""

import collections
from collections.abc import Mapping
import dataclasses
import math
import operator
import pathlib
from typing import Any

import pandas

from vlatrace_jax import policy
from vlatrace_jax import stats
from vlatrace_jax.storage import store
from vlatrace_jax.system import lists

# The episodes of each label in each suite.
Cells = dict[tuple[str, str], list[store.Entry]]

# The columns of `episodes.csv` that are as in the journal.
_STORED_COLUMNS = (
  "suite",
  "task",
  "trial",
  "outcome",
  "steps",
  "hand_x",
  "hand_y",
  "hand_z",
  "device",
  "error",
  "start",
)
_SUMMARY_COLUMNS = (
  "condition suite episodes successes rate ci_low ci_high errors tasks "
  "comparable"
)
# A published rate has its own error, so a near miss draws no warning.
_PUBLISHED_SLACK = 0.05
_ROWS_IN_REPR = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
  """What a run folder holds.

  Attributes:
    folder: Where it is.
    episodes: The rows of `episodes.csv`: every finished episode.
    summary: The rows of `summary.csv`: a rate for each complete cell.
    notes: What a reader of those rates must know.
    tables: The rows of its other CSV files, by their names without the ending.
    findings: The sentences that open the report, if one was written.
    shown: The report's tables, by their names under `tables/`. Each has a
      `caption`, and `rows` of texts.
  """

  folder: pathlib.Path
  episodes: pandas.DataFrame
  summary: pandas.DataFrame
  notes: tuple[str, ...]
  tables: Mapping[str, pandas.DataFrame] = dataclasses.field(
    default_factory=dict
  )
  findings: tuple[str, ...] = ()
  shown: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def __repr__(self) -> str:
    lines = [f"Results in {self.folder}: {len(self.episodes)} episodes"]
    rows = list(self.summary.head(_ROWS_IN_REPR).itertuples())
    names = [f"{row.condition} on {row.suite}" for row in rows]
    width = max(map(len, names), default=0)
    for name, row in zip(names, rows, strict=True):
      lines.append(f"  {name:<{width}}  {cell(row)}")
    if hidden := len(self.summary) - len(rows):
      lines.append(f"  ...and {hidden} more in .summary")
    if self.tables:
      lines.append(f"Tables: {', '.join(self.tables)}")
    return "\n".join([*lines, *self.notes])


def results(record: store.Record) -> Results:
  """Tabulates what a folder holds."""
  cells, pending = complete_cells(record)
  summary = pandas.DataFrame(
    [
      _summarize(record, label, suite, entries)
      for (label, suite), entries in cells.items()
    ],
    columns=_SUMMARY_COLUMNS.split(),
  )
  notes = _notes(record, summary, cells, pending)
  return Results(record.folder, _episodes(record), summary, tuple(notes))


def publish(tabulated: Results) -> None:
  """Replaces both CSV files."""
  lists.write(tabulated.folder / store.EPISODES, tabulated.episodes)
  lists.write(tabulated.folder / store.SUMMARY, tabulated.summary)


def cell(row: Any) -> str:
  """Returns a row of the summary as a text."""
  text = "no rate"
  if row.episodes:
    text = (
      f"{100 * row.rate:.1f}% [{100 * row.ci_low:.1f}, {100 * row.ci_high:.1f}]"
      f" {row.successes}/{row.episodes}"
    )
  if row.errors:
    text += f", errors: {row.errors}"
  return text if row.comparable else f"{text} *"


def _episodes(record: store.Record) -> pandas.DataFrame:
  as_stored = operator.attrgetter(*_STORED_COLUMNS)
  by_digest = collections.defaultdict(list)
  for key in sorted(record.entries):
    entry = record.entries[key]
    touched = " ".join(entry.touched or ())
    reached = ";".join(entry.reached or ())
    by_digest[key.condition_digest].append(
      (*as_stored(entry), touched, reached, entry.failure_kind)
    )
  rows = [
    (label, *row)
    for label, digest in record.manifest.conditions.items()
    for row in by_digest[digest]
  ]
  columns = ["condition", *_STORED_COLUMNS, "touched", "reached", "failure"]
  return pandas.DataFrame(rows, columns=columns)


def complete_cells(record: store.Record) -> tuple[Cells, set[tuple[str, str]]]:
  """Returns each cell's episodes, and the cells that have some to come.

  Successes finish first, so a rate counts a request only once all of that
  request's episodes for the cell are in. What is still to come is decided by
  the last command that asked for each task, so that a mistyped number of trials
  is forgotten once it has been corrected.

  Args:
    record: The folder.
  """
  manifest = record.manifest
  requests = collections.defaultdict(list)
  for run in manifest.runs:
    for suite in run["tasks"]:
      for label in run["conditions"]:
        digest = manifest.conditions[label]
        tasks = manifest.tasks_asked(run, digest, suite)
        requests[digest, suite].append((tasks, run["trials"]))
  cells, pending = {}, set()
  for label, digest in manifest.conditions.items():
    for suite in manifest.suites:
      asked = requests[digest, suite]
      wanted = {task: trials for tasks, trials in asked for task in tasks}
      stored = {
        task: _trials_stored(record, digest, suite, task) for task in wanted
      }
      if any(stored[task] < trials for task, trials in wanted.items()):
        pending.add((label, suite))
      counted: dict[int, int] = {}
      for tasks, trials in asked:
        if all(stored[task] >= trials for task in tasks):
          counted |= {task: max(trials, counted.get(task, 0)) for task in tasks}
      if counted:
        cells[label, suite] = [
          record.entries[store.Key(digest, suite, task, trial)]
          for task in sorted(counted)
          for trial in range(counted[task])
        ]
  return cells, pending


def _trials_stored(
  record: store.Record, digest: str, suite: str, task: int
) -> int:
  """Returns how many of a task's first trials are all stored."""
  trial = 0
  while store.Key(digest, suite, task, trial) in record.entries:
    trial += 1
  return trial


def _summarize(
  record: store.Record, label: str, suite: str, entries: list[store.Entry]
) -> dict[str, Any]:
  outcomes = collections.Counter(entry.outcome for entry in entries)
  successes, episodes = outcomes["success"], len(entries) - outcomes["error"]
  rate = low = high = math.nan
  if episodes:
    rate, (low, high) = successes / episodes, stats.wilson(successes, episodes)
  tasks = {entry.task for entry in entries}
  caveats = record.manifest.suites[suite]["caveats"]
  return {
    "condition": label,
    "suite": suite,
    "episodes": episodes,
    "successes": successes,
    "rate": rate,
    "ci_low": low,
    "ci_high": high,
    "errors": outcomes["error"],
    "tasks": len(tasks),
    "comparable": all(map(tasks.isdisjoint, caveats.values())),
  }


def _notes(
  record: store.Record,
  summary: pandas.DataFrame,
  cells: Cells,
  pending: set[tuple[str, str]],
) -> list[str]:
  manifest = record.manifest
  notes = []
  if kept := _last_origins(manifest).get(policy.KEPT_DEFAULTS):
    notes.append(f"{kept}.")
  for suite in manifest.suites:
    notes += _caveat_notes(manifest, suite)
    notes += _coverage_notes(manifest, suite, cells)
  notes += _baseline_notes(manifest, summary)
  notes += _edit_notes(manifest)
  notes += [
    sentence
    for run in manifest.runs
    for sentences in run.get("left_out", {}).values()
    for sentence in sentences
  ]
  causes = collections.Counter(entry.error for entry in record.entries.values())
  notes += [
    "Episodes that ended in an error are left out of the rates "
    f"({cause}: {count})."
    for cause, count in sorted(causes.items())
    if cause
  ]
  if pending:
    notes.append(
      f"Cells with episodes still to run: {len(pending)}. Rates count finished "
      "requests only; run the same command again, or its other shards, to go "
      "on."
    )
  return list(dict.fromkeys(notes + _mixed_setup_notes(record)))


def _last_origins(manifest: store.Manifest) -> Mapping[str, str]:
  return manifest.runs[-1].get("origins", {}) if manifest.runs else {}


def _caveat_notes(manifest: store.Manifest, name: str) -> list[str]:
  suite, notes = manifest.suites[name], []
  for caveat, tasks in suite["caveats"].items():
    subject = name
    if len(tasks) < suite["task_count"]:
      subject += f" (tasks {', '.join(map(str, tasks))})"
    notes.append(
      f"* {subject} is not comparable with published results: {caveat}."
    )
  return notes


def _coverage_notes(
  manifest: store.Manifest, name: str, cells: Cells
) -> list[str]:
  """Notes rates that are not over the same starts, or not over all tasks."""
  task_count, notes = manifest.suites[name]["task_count"], []
  start_lists = dict.fromkeys(
    tuple((entry.task, entry.trial) for entry in entries)
    for (label, suite), entries in cells.items()
    # An edit is for some tasks only, and its table says which.
    if suite == name and manifest.conditions[label] not in manifest.edits
  )
  if len(start_lists) > 1:
    notes.append(
      f"The conditions of {name} ran different tasks or trials, so their rates "
      "are not paired. Rerun with all of them to level that."
    )
  for starts in start_lists:
    trials = collections.Counter(task for task, _ in starts)
    if len(trials) < task_count:
      notes.append(
        f"Rates of {name} cover {len(trials)} of its {task_count} tasks."
      )
    if len(set(trials.values())) > 1:
      notes.append(f"Rates of {name} weigh its tasks by unequal trials.")
  return notes


def _baseline_notes(
  manifest: store.Manifest, summary: pandas.DataFrame
) -> list[str]:
  source = _last_origins(manifest).get(policy.RATES_SOURCE)
  credit = f" ({source})" if source else ""
  notes = []
  for row in summary[summary["condition"] == "baseline"].itertuples():
    published = manifest.suites[row.suite]["published_rate"]
    if (
      row.comparable
      and published
      and row.ci_high < published - _PUBLISHED_SLACK
    ):
      notes.append(
        f"The baseline on {row.suite} is {row.rate:.1%}, far below the "
        f"{published:.1%} published for this checkpoint{credit}. Find out why "
        "before you trust a knockout; start with `vlatrace doctor`."
      )
  return notes


def _edit_notes(manifest: store.Manifest) -> list[str]:
  return [
    f"{label} on {suite} task {task} is scored against the old goal only: "
    f"{edit['remark']}."
    for label, digest in manifest.conditions.items()
    for suite, edits in manifest.edits.get(digest, {}).items()
    for task, edit in edits.items()
    if edit["remark"]
  ]


def _mixed_setup_notes(record: store.Record) -> list[str]:
  """Notes what changed between runs without being a reason to refuse one."""
  seen = collections.defaultdict(set)
  for number in {entry.run for entry in record.entries.values()}:
    run = record.manifest.runs[number]
    seen["kind of device"].add(run.get("device", ""))
    seen["renderer"].add(run["renderer"].get("renderer", ""))
    for package in ("vlatrace-jax", "mujoco-core"):
      seen[f"version of {package}"].add(run["versions"].get(package, ""))
  return [
    f"Episodes ran on more than one {what}: {', '.join(sorted(values))}."
    for what, values in seen.items()
    if len(values) > 1
  ]
