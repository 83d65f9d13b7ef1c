"""A run folder as the report reads it, with every drop from the baseline."""

import collections
from collections.abc import Collection, Iterable, Mapping
import functools
import pathlib
from typing import Any

import pandas

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.runs import pairing
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store

BASELINE = pairing.BASELINE
Counts = pairing.Counts
count_changes = pairing.count_changes
rate_with_interval = pairing.rate_with_interval
succeeded = pairing.succeeded
without_errors = pairing.without_errors

_TASK_COLUMNS = "condition suite task episodes successes rate ci_low ci_high"


class Run(pairing.Outcomes):
  """One run folder, with the statistics that every section shares.

  A cell is one condition in one suite, and is named by `(label, suite)`.

  Attributes:
    record: What the folder holds.
    manifest: Its manifest.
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
    super().__init__(record)
    self.record = record
    self.manifest = record.manifest
    self.results = tables.results(record, self)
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

  def task_title(self, suite: str, task: int) -> str:
    """Returns a task's number, with its instruction if that was stored."""
    instruction = self.task(suite, task).get("instruction")
    return f'task {task} ("{instruction}")' if instruction else f"task {task}"

  @functools.cached_property
  def keys_with_images(self) -> set[store.Key]:
    """The episodes of which some images were kept."""
    return artifacts.keys_with_stills(self.record.folder, self.manifest.suites)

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
        rate = rate_with_interval(
          successes,
          len(episodes),
          is_sequential=self.is_sequential(label, suite),
        )
        rows.append((label, suite, task, len(episodes), successes, *rate))
    return pandas.DataFrame(rows, columns=_TASK_COLUMNS.split())


def group_by_task(
  entries: Iterable[store.Entry],
) -> dict[int, list[store.Entry]]:
  """Groups episodes by their task."""
  groups = collections.defaultdict(list)
  for entry in entries:
    groups[entry.task].append(entry)
  return groups


def _kinds_of(label: str) -> set[str]:
  kinds = labels_lib.kinds_in(label)
  return {matched_control.TERM} if matched_control.TERM in kinds else kinds


def _by_cell(table: pandas.DataFrame) -> dict[tuple[str, str], Any]:
  return {(row.condition, row.suite): row for row in table.itertuples()}
