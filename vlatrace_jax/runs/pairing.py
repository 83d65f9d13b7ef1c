"""Compares conditions on their shared starts, by the tests that fit them.

A cell whose size depended on its outcomes needs `sequential`'s tests, and any
other gets those of `stats`. Make every rate and drop of a run through here.
"""

from collections.abc import Iterable, Mapping, Sequence
import functools
import math
from typing import Any, NamedTuple

import pandas

from vlatrace_jax import sequential
from vlatrace_jax import stats
from vlatrace_jax.runs import cells as cells_lib
from vlatrace_jax.storage import store

BASELINE = cells_lib.BASELINE

# A condition's label, and a suite.
CellName = tuple[str, str]
Pair = tuple[store.Entry, store.Entry]

_PAIRED_COLUMNS = (
  "condition suite pairs lost gained drop drop_low drop_high p p_holm decided "
  "trials_needed negligible margin sequential stopped_early"
)


class Counts(NamedTuple):
  """Of a cell's pairs, how many successes were lost and gained."""

  lost: int
  gained: int
  pairs: int
  tasks: int


class Outcomes:
  """The episodes that count in a folder, by label and suite.

  Attributes:
    cells: The episodes of each complete cell.
    sizes: How each of those came to its size.
    pending: The cells that have episodes to come.
  """

  def __init__(self, record: store.Record):
    self._manifest = manifest = record.manifest
    self.cells: dict[CellName, list[store.Entry]] = {}
    self.sizes: dict[CellName, cells_lib.Cell] = {}
    self.pending: set[CellName] = set()
    tallied = cells_lib.Tally(record).cells
    for label, digest in manifest.conditions.items():
      for suite in manifest.suites:
        cell = tallied.get((digest, suite), cells_lib.Cell())
        if cell.is_pending:
          self.pending.add((label, suite))
        if cell.trials:
          self.sizes[label, suite] = cell
          self.cells[label, suite] = [
            record.entries[store.Key(digest, suite, task, trial)]
            for task, trial in cell.starts()
          ]

  def is_sequential(self, label: str, suite: str) -> bool:
    """Returns whether a cell's size depended on outcomes."""
    size = self.sizes.get((label, suite))
    return size is not None and size.rule is not None

  def pairs(
    self, label: str, suite: str, against: str = BASELINE
  ) -> list[Pair]:
    """Returns the baseline's episode beside each of a cell's, but no errors."""
    references = {
      (entry.task, entry.trial): entry
      for entry in without_errors(self.cells.get((against, suite), ()))
    }
    if not references:
      return []
    return [
      (references[entry.task, entry.trial], entry)
      for entry in without_errors(self.cells[label, suite])
      if (entry.task, entry.trial) in references
    ]

  def are_pairs_sequential(
    self, label: str, suite: str, against: str = BASELINE
  ) -> bool:
    """Returns whether the number of `pairs` depended on outcomes."""
    own, other = self.sizes[label, suite], self.sizes[against, suite]
    cuts_short = any(
      other.trials.get(task, 0) < trials for task, trials in own.trials.items()
    )
    return own.rule is not None or (other.rule is not None and cuts_short)

  def drop(self, label: str, suite: str, against: str = BASELINE) -> stats.Drop:
    """Tests a cell against another with which it has `pairs`."""
    counts = count_changes(self.pairs(label, suite, against))
    return _test(counts, self.are_pairs_sequential(label, suite, against))

  @functools.cached_property
  def paired(self) -> pandas.DataFrame:
    """The rows of `paired.csv`. All its tests are corrected together."""
    digests = self._manifest.conditions
    counts_by_cell = {
      (label, suite): count_changes(pairs)
      for label, suite in self.cells
      if digests[label] != digests.get(BASELINE)
      and (pairs := self.pairs(label, suite))
    }
    # Labels with the same digest share their episodes, and so are one test.
    tests = {
      (digests[label], suite): _test(
        counts, self.are_pairs_sequential(label, suite)
      )
      for (label, suite), counts in counts_by_cell.items()
    }
    # Cells with an effect stop first, so those still to come count already.
    rules = [size.rule for size in self.sizes.values() if size.rule]
    family = max([len(tests), *(rule.comparisons for rule in rules)])
    p_holm = _holm(tests, family)
    rows = []
    for (label, suite), counts in counts_by_cell.items():
      test, size = tests[digests[label], suite], self.sizes[label, suite]
      is_sequential = self.are_pairs_sequential(label, suite)
      decided = p_holm[digests[label], suite] < stats.ALPHA
      margin = size.rule.margin if size.rule else stats.USUAL_MARGIN
      rows.append(
        {
          "condition": label,
          "suite": suite,
          "pairs": counts.pairs,
          "lost": counts.lost,
          "gained": counts.gained,
          "drop": test.drop,
          "drop_low": test.low,
          "drop_high": test.high,
          "p": test.p,
          "p_holm": p_holm[digests[label], suite],
          "decided": decided,
          "trials_needed": (
            math.nan
            if decided or is_sequential
            else _trials_needed(counts, family)
          ),
          "negligible": test.is_negligible(margin),
          "margin": margin,
          "sequential": is_sequential,
          "stopped_early": size.stopped_early,
        }
      )
    return pandas.DataFrame(rows, columns=_PAIRED_COLUMNS.split())


def rate_with_interval(
  count: int, total: int, *, is_sequential: bool
) -> tuple[float, float, float]:
  """Returns a rate and its interval, or NaN if there is nothing to count.

  Args:
    count: Episodes in which something happened.
    total: All episodes.
    is_sequential: Whether their number depended on outcomes. The interval is
      then a confidence sequence, and otherwise Wilson's.
  """
  if not total:
    return math.nan, math.nan, math.nan
  interval = sequential.rate_interval if is_sequential else stats.wilson
  return count / total, *interval(count, total)


def without_errors(entries: Iterable[store.Entry]) -> list[store.Entry]:
  """Returns the episodes that ended in success or failure."""
  return [entry for entry in entries if entry.outcome != "error"]


def succeeded(entry: store.Entry) -> bool:
  """Returns whether an episode was a success."""
  return entry.outcome == "success"


def count_changes(pairs: Sequence[Pair]) -> Counts:
  """Counts the pairs whose second episode ended otherwise than the first."""
  changes = [succeeded(before) - succeeded(after) for before, after in pairs]
  return Counts(
    lost=changes.count(1),
    gained=changes.count(-1),
    pairs=len(pairs),
    tasks=len({entry.task for entry, _ in pairs}),
  )


def _test(counts: Counts, is_sequential: bool) -> stats.Drop:
  test = sequential.paired if is_sequential else stats.paired
  return test(counts.lost, counts.gained, counts.pairs)


def _holm(tests: Mapping[Any, stats.Drop], family: int) -> dict[Any, float]:
  """Corrects tests as some of a family whose others have found nothing."""
  p = [test.p for test in tests.values()] + [1.0] * (family - len(tests))
  return dict(zip(tests, stats.holm(p), strict=False))


def _trials_needed(counts: Counts, tests: int) -> float:
  """Returns the trials for each task that would decide an effect this large."""
  if counts.lost == counts.gained:
    return math.nan
  pairs = stats.pairs_needed(counts.lost, counts.gained, counts.pairs, tests)
  return math.ceil(max(pairs, counts.pairs + 1) / counts.tasks)
