"""A run folder as the report reads it, with every drop from the baseline."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
import functools
import math
import pathlib
from typing import Any, NamedTuple

import pandas

from vlatrace_jax import stats
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import store

BASELINE = "baseline"

_PAIRED_COLUMNS = (
  "condition suite pairs lost gained drop drop_low drop_high p p_holm decided "
  "trials_needed"
)
_TASK_COLUMNS = "condition suite task episodes successes rate ci_low ci_high"


class Run:
  """One run folder, with the statistics that every section shares.

  A cell is one condition in one suite, and is named by `(label, suite)`.

  Attributes:
    record: What the folder holds.
    manifest: Its manifest.
    cells: The episodes of each complete cell.
    results: Its rates and notes.
    rates: The rows of `summary.csv`, by cell.
    report_dir: Where its report is written.
    prefix: Keeps its files apart from other runs' in a report on several.
  """

  def __init__(
    self,
    record: store.Record,
    *,
    report_dir: pathlib.Path | None = None,
    prefix: str = "",
  ):
    self.record = record
    self.manifest = record.manifest
    self.cells, _ = tables.complete_cells(record)
    self.results = tables.results(record)
    self.rates = _by_cell(self.results.summary)
    self.report_dir = report_dir or record.folder
    self.prefix = prefix

  @property
  def all_labels(self) -> list[str]:
    """The labels that have a rate."""
    return list(dict.fromkeys(label for label, _ in self.cells))

  def labels(self, *kinds: str, windowed: bool = True) -> list[str]:
    """Returns those with an intervention of one of some kinds.

    Args:
      *kinds: Values of `Intervention.kind`. A control is of its own kind only.
      windowed: Whether to include those that are points of a layer curve.
    """
    return [
      label
      for label in self.all_labels
      if not _kinds_of(label).isdisjoint(kinds)
      and (windowed or not labels_lib.curve_point(label))
    ]

  def suites(self, labels: Collection[str]) -> list[str]:
    """Returns the suites of some labels, or the baseline's if it is alone."""
    others = set(labels) - {BASELINE} or labels
    found = {suite for label, suite in self.cells if label in others}
    return [suite for suite in self.manifest.suites if suite in found]

  def task(self, suite: str, task: int) -> Mapping[str, Any]:
    """Returns what is stored of a task, which in format 1 is nothing."""
    return self.manifest.suites[suite].get("tasks", {}).get(str(task), {})

  def pairs(
    self, label: str, suite: str, against: str = BASELINE
  ) -> list[tuple[store.Entry, store.Entry]]:
    """Returns the baseline's episode beside each of a cell's, but no errors."""
    baselines = {
      (entry.task, entry.trial): entry
      for entry in without_errors(self.cells.get((against, suite), ()))
    }
    if not baselines:
      return []
    return [
      (baselines[entry.task, entry.trial], entry)
      for entry in without_errors(self.cells[label, suite])
      if (entry.task, entry.trial) in baselines
    ]

  @functools.cached_property
  def paired(self) -> pandas.DataFrame:
    """The rows of `paired.csv`. All its tests are corrected together."""
    digests = self.manifest.conditions
    counts_by_cell = {
      (label, suite): count_changes(pairs)
      for label, suite in self.cells
      if digests[label] != digests.get(BASELINE)
      and (pairs := self.pairs(label, suite))
    }
    # Labels with the same digest share their episodes, and so are one test.
    tests = {
      (digests[label], suite): stats.paired(
        counts.lost, counts.gained, counts.pairs
      )
      for (label, suite), counts in counts_by_cell.items()
    }
    corrected = stats.holm([test.p for test in tests.values()])
    p_holm_by_test = dict(zip(tests, corrected, strict=True))
    rows = []
    for (label, suite), counts in counts_by_cell.items():
      drop, drop_low, drop_high, p = tests[digests[label], suite]
      p_holm = p_holm_by_test[digests[label], suite]
      decided = p_holm < stats.ALPHA
      rows.append(
        {
          "condition": label,
          "suite": suite,
          "pairs": counts.pairs,
          "lost": counts.lost,
          "gained": counts.gained,
          "drop": drop,
          "drop_low": drop_low,
          "drop_high": drop_high,
          "p": p,
          "p_holm": p_holm,
          "decided": decided,
          "trials_needed": (
            math.nan if decided else _trials_needed(counts, len(tests))
          ),
        }
      )
    return pandas.DataFrame(rows, columns=_PAIRED_COLUMNS.split())

  @functools.cached_property
  def drops(self) -> dict[tuple[str, str], Any]:
    """The rows of `paired.csv`, by cell."""
    return _by_cell(self.paired)

  def drops_of(self, labels: Collection[str]) -> list[Any]:
    """Returns the rows of `paired.csv` for some labels, in every suite."""
    return [row for (label, _), row in self.drops.items() if label in labels]

  @functools.cached_property
  def by_task(self) -> pandas.DataFrame:
    """The rows of `tasks.csv`."""
    rows = []
    for (label, suite), entries in self.cells.items():
      for task, episodes in group_by_task(without_errors(entries)).items():
        successes = sum(map(succeeded, episodes))
        rate = rate_with_interval(successes, len(episodes))
        rows.append((label, suite, task, len(episodes), successes, *rate))
    return pandas.DataFrame(rows, columns=_TASK_COLUMNS.split())


def without_errors(entries: Iterable[store.Entry]) -> list[store.Entry]:
  """Returns the episodes that ended in success or failure."""
  return [entry for entry in entries if entry.outcome != "error"]


def succeeded(entry: store.Entry) -> bool:
  """Returns whether an episode was a success."""
  return entry.outcome == "success"


def group_by_task(
  entries: Iterable[store.Entry],
) -> dict[int, list[store.Entry]]:
  """Groups episodes by their task."""
  groups = collections.defaultdict(list)
  for entry in entries:
    groups[entry.task].append(entry)
  return groups


def rate_with_interval(count: int, total: int) -> tuple[float, float, float]:
  """Returns a rate and its interval, or NaN if there is nothing to count."""
  if not total:
    return math.nan, math.nan, math.nan
  return count / total, *stats.wilson(count, total)


class Counts(NamedTuple):
  """Of a cell's pairs, how many successes were lost and gained."""

  lost: int
  gained: int
  pairs: int
  tasks: int


def count_changes(pairs: Sequence[tuple[store.Entry, store.Entry]]) -> Counts:
  """Counts the pairs whose second episode ended otherwise than the first."""
  changes = [succeeded(before) - succeeded(after) for before, after in pairs]
  return Counts(
    lost=changes.count(1),
    gained=changes.count(-1),
    pairs=len(pairs),
    tasks=len({entry.task for entry, _ in pairs}),
  )


def _trials_needed(counts: Counts, tests: int) -> float:
  """Returns the trials for each task that would decide an effect this large."""
  if counts.lost == counts.gained:
    return math.nan
  pairs = stats.pairs_needed(counts.lost, counts.gained, counts.pairs, tests)
  return math.ceil(max(pairs, counts.pairs + 1) / counts.tasks)


def _kinds_of(label: str) -> set[str]:
  kinds = labels_lib.kinds_in(label)
  return {matched_control.TERM} if matched_control.TERM in kinds else kinds


def _by_cell(table: pandas.DataFrame) -> dict[tuple[str, str], Any]:
  return {(row.condition, row.suite): row for row in table.itertuples()}
