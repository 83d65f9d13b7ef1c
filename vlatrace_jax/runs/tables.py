"""The tables of a run folder, and what must be said beside them."""

import collections
from collections.abc import Mapping
import dataclasses
import operator
import pathlib
from typing import Any

import pandas

from vlatrace_jax import policy
from vlatrace_jax.runs import cells as cells_lib
from vlatrace_jax.runs import pairing
from vlatrace_jax.storage import store
from vlatrace_jax.system import lists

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
  "comparable sequential stopped_early"
)
# A published rate has its own error, so a near miss draws no warning.
_PUBLISHED_SLACK = 0.05
_ROWS_IN_REPR = 12
_MOST_TASKS_NAMED = 20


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


def results(
  record: store.Record, outcomes: pairing.Outcomes | None = None
) -> Results:
  """Tabulates what a folder holds, given its outcomes if they are at hand."""
  outcomes = outcomes or pairing.Outcomes(record)
  summary = pandas.DataFrame(
    [
      _summarize(record, label, suite, entries, outcomes.sizes[label, suite])
      for (label, suite), entries in outcomes.cells.items()
    ],
    columns=_SUMMARY_COLUMNS.split(),
  )
  notes = _notes(record, summary, outcomes)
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
  if row.sequential:
    text += ", stopped" if row.stopped_early else ", sequential"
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


def _summarize(
  record: store.Record,
  label: str,
  suite: str,
  entries: list[store.Entry],
  size: cells_lib.Cell,
) -> dict[str, Any]:
  outcomes = collections.Counter(entry.outcome for entry in entries)
  successes, episodes = outcomes["success"], len(entries) - outcomes["error"]
  rate, low, high = pairing.rate_with_interval(
    successes, episodes, is_sequential=size.rule is not None
  )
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
    "sequential": size.rule is not None,
    "stopped_early": size.stopped_early,
  }


def _notes(
  record: store.Record, summary: pandas.DataFrame, outcomes: pairing.Outcomes
) -> list[str]:
  manifest = record.manifest
  notes = policy.notes_in(_last_origins(manifest))
  for suite in manifest.suites:
    notes += _caveat_notes(manifest, suite)
    notes += _coverage_notes(manifest, suite, outcomes)
  notes += _sequential_notes(manifest, outcomes)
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
  if outcomes.pending:
    notes.append(
      f"Cells with episodes still to run: {len(outcomes.pending)}. Rates count "
      "finished requests only; run the same command again, or its other "
      "shards, to go on."
    )
  return list(dict.fromkeys(notes + _mixed_setup_notes(record)))


def _last_origins(manifest: store.Manifest) -> Mapping[str, str]:
  return manifest.runs[-1].get("origins", {}) if manifest.runs else {}


def _caveat_notes(manifest: store.Manifest, name: str) -> list[str]:
  suite, notes = manifest.suites[name], []
  for caveat, tasks in suite["caveats"].items():
    subject = name
    if _MOST_TASKS_NAMED < len(tasks) < suite["task_count"]:
      subject += f" ({len(tasks)} tasks, listed in {store.MANIFEST})"
    elif len(tasks) < suite["task_count"]:
      subject += f" (tasks {', '.join(map(str, tasks))})"
    notes.append(
      f"* {subject} is not comparable with published results: {caveat}."
    )
  return notes


def _coverage_notes(
  manifest: store.Manifest, name: str, outcomes: pairing.Outcomes
) -> list[str]:
  """Notes rates that are not over the same starts, or not over all tasks."""
  task_count, notes = manifest.suites[name]["task_count"], []
  sizes = [
    size
    for (label, suite), size in outcomes.sizes.items()
    # An edit is for some tasks only, and its table says which.
    if suite == name and manifest.conditions[label] not in manifest.edits
  ]
  # Cells that may stop early are meant to differ in their trials.
  task_sets = {frozenset(size.trials) for size in sizes}
  fixed = {frozenset(size.trials.items()) for size in sizes if not size.rule}
  if len(task_sets) > 1 or len(fixed) > 1:
    notes.append(
      f"The conditions of {name} ran different tasks or trials, so their rates "
      "are not paired. Rerun with all of them to level that."
    )
  for trials in (size.trials for size in sizes):
    if len(trials) < task_count:
      notes.append(
        f"Rates of {name} cover {len(trials)} of its {task_count} tasks."
      )
    if len(set(trials.values())) > 1:
      notes.append(f"Rates of {name} weigh its tasks by unequal trials.")
  return notes


def _sequential_notes(
  manifest: store.Manifest, outcomes: pairing.Outcomes
) -> list[str]:
  sizes = [size for size in outcomes.sizes.values() if size.rule]
  if not sizes:
    return []
  notes = [
    f"{sum(size.stopped_early for size in sizes)} of the {len(sizes)} cells "
    "that could stop early did. All of them have 95% confidence sequences for "
    "intervals, which hold wherever a cell stops. A stopped cell's own rate "
    "tends to overstate its verdict, so quote rates from a run without "
    "--stop_early."
  ]
  paired = outcomes.paired
  if unsettled := sum(
    paired["stopped_early"] & ~paired["decided"] & ~paired["negligible"]
  ):
    notes.append(
      f"Cells that were stopped, but have no verdict since more was added to "
      f"the folder: {unsettled}. Run their command again, and they go on."
    )
  if manifest.attention:
    notes.append(
      "Intervals of attention assume a fixed number of episodes, so they are "
      "only approximate for cells that could stop early."
    )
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
