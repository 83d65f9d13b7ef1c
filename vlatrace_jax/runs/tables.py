"""The tables of a run folder, and what must be said beside them."""

import collections
from collections.abc import Mapping
import dataclasses
import operator
import pathlib

import pandas

from vlatrace_jax import policy
from vlatrace_jax import stats
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.storage import store
from vlatrace_jax.system import lists

_EPISODE_COLUMNS = (
  "condition suite task trial outcome steps hand_x hand_y hand_z device error "
  "start touched reached"
)
_SUMMARY_COLUMNS = (
  "condition suite episodes successes rate ci_low ci_high errors tasks "
  "comparable"
)
# A published rate has its own error, so a near miss draws no warning.
_PUBLISHED_SLACK = 0.05


@dataclasses.dataclass(frozen=True)
class Results:
  """A run folder, read.

  Attributes:
    folder: Where it is.
    episodes: The rows of `episodes.csv`: every finished episode.
    summary: The rows of `summary.csv`: a rate for each complete cell.
    notes: What a reader of those rates must know.
    tables: The rows of its other CSV files, by their names without the ending.
  """

  folder: pathlib.Path
  episodes: pandas.DataFrame
  summary: pandas.DataFrame
  notes: tuple[str, ...]
  tables: Mapping[str, pandas.DataFrame] = dataclasses.field(
    default_factory=dict
  )


def results(record: store.Record) -> Results:
  """Tabulates what a folder holds."""
  cells, pending = complete_cells(record)
  summary = pandas.DataFrame(
    [_summarize(record, *key, entries) for key, entries in cells.items()],
    columns=_SUMMARY_COLUMNS.split(),
  )
  notes = _notes(record, summary, cells, pending)
  return Results(record.folder, _episodes(record), summary, tuple(notes))


def publish(tabulated: Results) -> None:
  """Replaces both CSV files."""
  for name, table in [
    (store.EPISODES, tabulated.episodes),
    (store.SUMMARY, tabulated.summary),
  ]:
    lists.write(tabulated.folder / name, table)


def cell(row: pandas.Series) -> str:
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
  by_knockout = collections.defaultdict(list)
  plain = operator.attrgetter(*_EPISODE_COLUMNS.split()[1:-2])
  for key in sorted(record.entries):
    entry = record.entries[key]
    by_knockout[key.condition_digest].append(
      (
        *plain(entry),
        " ".join(entry.touched or ()),
        ";".join(entry.reached or ()),
      )
    )
  rows = [
    (label, *entry)
    for label, knockout in record.manifest.conditions.items()
    for entry in by_knockout[knockout]
  ]
  return pandas.DataFrame(rows, columns=_EPISODE_COLUMNS.split())


Cells = dict[tuple[str, str], list[store.Entry]]


def complete_cells(record: store.Record) -> tuple[Cells, set[tuple[str, str]]]:
  """Returns each cell's episodes, and the cells that have some to come.

  Successes finish first, so a rate counts a request only once all of that
  request's episodes for the cell are in.

  Args:
    record: The folder.
  """
  manifest = record.manifest
  asked = collections.defaultdict(set)
  for run in manifest.runs:
    for suite, tasks in run["tasks"].items():
      for label in run["conditions"]:
        asked[manifest.conditions[label], suite].add(
          (tuple(tasks), run["trials"])
        )
  cells, pending = {}, set()
  for label, knockout in manifest.conditions.items():
    for suite in manifest.suites:
      counted = set()
      for tasks, trials in asked[knockout, suite]:
        keys = {
          store.Key(knockout, suite, task, trial)
          for task in manifest.applicable_tasks(knockout, suite, tasks)
          for trial in range(trials)
        }
        if keys <= record.entries.keys():
          counted |= keys
        else:
          pending.add((label, suite))
      if counted:
        cells[label, suite] = [record.entries[key] for key in sorted(counted)]
  return cells, pending


def _summarize(
  record: store.Record, label: str, suite: str, entries: list[store.Entry]
) -> tuple:
  outcomes = collections.Counter(entry.outcome for entry in entries)
  successes, judged = outcomes["success"], len(entries) - outcomes["error"]
  rate = [float("nan")] * 3
  if judged:
    rate = [successes / judged, *stats.wilson(successes, judged)]
  tasks = {entry.task for entry in entries}
  caveats = record.manifest.suites[suite]["caveats"]
  comparable = not any(tasks.intersection(of) for of in caveats.values())
  return (
    *(label, suite, judged, successes, *rate),
    *(outcomes["error"], len(tasks), comparable),
  )


def _notes(
  record: store.Record,
  summary: pandas.DataFrame,
  cells: Cells,
  pending: set[tuple[str, str]],
) -> list[str]:
  notes = []
  origins = (record.manifest.runs or [{}])[-1].get("origins", {})
  if kept := origins.get(policy.KEPT_DEFAULTS):
    notes.append(f"{kept}.")
  source = origins.get(policy.RATES_SOURCE)
  credit = f" ({source})" if source else ""
  for name, suite in record.manifest.suites.items():
    for caveat, tasks in suite["caveats"].items():
      which = f" (tasks {', '.join(map(str, tasks))})"
      notes.append(
        f"* {name}{which if len(tasks) < suite['task_count'] else ''} is not "
        f"comparable with published results: {caveat}."
      )
    starts = {
      tuple((entry.task, entry.trial) for entry in entries)
      for (label, of), entries in cells.items()
      if of == name and "edit" not in labels_lib.kinds_in(label)
    }
    if len(starts) > 1:
      notes.append(
        f"The conditions of {name} ran different tasks or trials, so their "
        "rates are not paired. Rerun with all of them to level that."
      )
    for played in starts:
      trials = collections.Counter(task for task, _ in played)
      if len(trials) < suite["task_count"]:
        notes.append(
          f"Rates of {name} cover {len(trials)} of its {suite['task_count']} "
          "tasks."
        )
      if len(set(trials.values())) > 1:
        notes.append(f"Rates of {name} weigh its tasks by unequal trials.")
  for row in summary[summary["condition"] == "baseline"].itertuples():
    published = record.manifest.suites[row.suite]["published_rate"]
    if (
      row.comparable
      and published
      and row.ci_high < published - _PUBLISHED_SLACK
    ):
      notes.append(
        f"The baseline on {row.suite} is {row.rate:.1%}, far below the "
        f"{published:.1%} published for this checkpoint{credit}. Find out "
        "why before you trust a knockout; start with `vlatrace doctor`."
      )
  for label, digest in record.manifest.conditions.items():
    for name, tasks in record.manifest.edits.get(digest, {}).items():
      notes += [
        f"{label} on {name} task {task} is scored against the old goal only: "
        f"{edit['remark']}."
        for task, edit in tasks.items()
        if edit["remark"]
      ]
  causes = collections.Counter(
    e.error for e in record.entries.values() if e.error
  )
  notes += [
    f"Episodes that ended in an error are left out of the rates ({cause}: {n})."
    for cause, n in sorted(causes.items())
  ]
  if pending:
    notes.append(
      f"Cells with episodes still to run: {len(pending)}. Rates count finished "
      "requests only; run the same command again, or its other shards, to go "
      "on."
    )
  return list(dict.fromkeys(notes + _mixed_setups(record)))


def _mixed_setups(record: store.Record) -> list[str]:
  """Notes what changed between runs without being a reason to refuse one."""
  seen = collections.defaultdict(set)
  for entry in record.entries.values():
    run = record.manifest.runs[entry.run]
    seen["kind of device"].add(run.get("device", ""))
    seen["renderer"].add(run["renderer"].get("renderer", ""))
    for package in ("vlatrace-jax", "mujoco-core"):
      seen[f"version of {package}"].add(run["versions"].get(package, ""))
  return [
    f"Episodes ran on more than one {what}: {', '.join(sorted(values))}."
    for what, values in seen.items()
    if len(values) > 1
  ]
