"""A run folder as the report reads it, with every drop from the baseline."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
import functools
import math
from typing import Any

import pandas

from vlatrace_jax import stats
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import store

BASELINE = "baseline"

_PAIRED_COLUMNS = (
  "condition suite pairs lost gained drop drop_low drop_high p p_holm decided "
  "trials_needed"
)
_TASK_COLUMNS = "condition suite task episodes successes rate ci_low ci_high"


class Run:
  """One folder.

  Attributes:
    record: What it holds.
    manifest: Its manifest.
    cells: The episodes of each complete condition and suite.
    results: Its rates and notes.
    prefix: What tells its figures and panels from those of other runs.
  """

  def __init__(self, record: store.Record, prefix: str = ""):
    self.record, self.manifest, self.prefix = record, record.manifest, prefix
    self.cells, _ = tables.complete_cells(record)
    self.results = tables.results(record)
    self.rates = _by_cell(self.results.summary)

  def labels(self, *kinds: str) -> list[str]:
    """Returns the labels that have a rate and a term of one of some kinds."""
    return [
      label
      for label in dict.fromkeys(label for label, _ in self.cells)
      if labels_lib.kinds_in(label).intersection(kinds)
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
    self, label: str, suite: str
  ) -> list[tuple[store.Entry, store.Entry]]:
    """Returns the baseline's episode beside each of a cell's, but no errors."""
    usual = self._baselines.get(suite, {})
    return [
      (usual[it.task, it.trial], it)
      for it in judged(self.cells[label, suite])
      if (it.task, it.trial) in usual
    ]

  @functools.cached_property
  def paired(self) -> pandas.DataFrame:
    """The rows of `paired.csv`. All its tests are corrected together."""
    digests, counts = self.manifest.conditions, {}
    for label, suite in self.cells:
      if digests[label] != digests.get(BASELINE):
        pairs = self.pairs(label, suite)
        changes = [_won(before) - _won(after) for before, after in pairs]
        tasks = len({it.task for it, _ in pairs})
        if pairs:
          counted = (changes.count(1), changes.count(-1), len(pairs))
          counts[label, suite] = (counted, tasks)
    tests = {
      (digests[label], suite): stats.paired(*counted).p
      for (label, suite), (counted, _) in counts.items()
    }
    adjusted = dict(zip(tests, stats.holm([*tests.values()]), strict=True))
    rows = []
    for (label, suite), ((lost, gained, count), tasks) in counts.items():
      p_holm, needed = adjusted[digests[label], suite], math.nan
      if p_holm >= stats.ALPHA and lost != gained:
        wanted = stats.pairs_needed(lost, gained, count, len(tests))
        needed = math.ceil(max(wanted, count + 1) / tasks)
      rows.append(
        (
          *(label, suite, count, lost, gained),
          *stats.paired(lost, gained, count),
          *(p_holm, p_holm < stats.ALPHA, needed),
        )
      )
    return pandas.DataFrame(rows, columns=_PAIRED_COLUMNS.split())

  @functools.cached_property
  def drops(self) -> dict[tuple[str, str], Any]:
    """The same rows, by label and suite."""
    return _by_cell(self.paired)

  @functools.cached_property
  def by_task(self) -> pandas.DataFrame:
    """The rows of `tasks.csv`."""
    rows = [
      (*cell, task, len(some), won := sum(map(_won, some)), *share(won, some))
      for cell, entries in self.cells.items()
      for task, some in group_by_task(judged(entries)).items()
    ]
    return pandas.DataFrame(rows, columns=_TASK_COLUMNS.split())

  @functools.cached_property
  def _baselines(self) -> dict[str, dict[tuple[int, int], store.Entry]]:
    return {
      suite: {(it.task, it.trial): it for it in judged(entries)}
      for (label, suite), entries in self.cells.items()
      if label == BASELINE
    }


def judged(entries: Iterable[store.Entry]) -> list[store.Entry]:
  """Leaves out errors."""
  return [entry for entry in entries if entry.outcome != "error"]


def group_by_task(entries: Iterable[store.Entry]) -> dict[int, list]:
  """Groups episodes by their task."""
  groups = collections.defaultdict(list)
  for entry in entries:
    groups[entry.task].append(entry)
  return groups


def share(count: int, among: Sequence[Any]) -> tuple[float, float, float]:
  """Returns a rate and its interval, or NaN if there is nothing to count."""
  if not among:
    return math.nan, math.nan, math.nan
  return count / len(among), *stats.wilson(count, len(among))


def _won(entry: store.Entry) -> bool:
  return entry.outcome == "success"


def _by_cell(table: pandas.DataFrame) -> dict[tuple[str, str], Any]:
  return {(row.condition, row.suite): row for row in table.itertuples()}
