"""Which of a folder's episodes count towards each rate.

A cell is one condition in one suite. Successes finish first, so a cell counts
what a command asked of it only once all of that is in. With `--stop_early`, it
asks for whole rounds of one trial of every task, up to the first that settles
the condition. Any later episode is surplus: it stays stored, but never counts.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from vlatrace_jax import sequential
from vlatrace_jax.storage import store

BASELINE = "baseline"
# The field of a command in the manifest that holds its `sequential.Rule`.
RULE = "stop_early"

# A condition's digest, and a suite.
CellId = tuple[str, str]


@dataclasses.dataclass
class Cell:
  """What counts of one cell.

  Attributes:
    trials: How many of each task's first trials do.
    rule: What could have stopped it. None if its size was fixed beforehand.
    stopped_early: Whether that left out some trials that were asked for.
    is_pending: Whether it has episodes to come.
  """

  trials: dict[int, int] = dataclasses.field(default_factory=dict)
  rule: sequential.Rule | None = None
  stopped_early: bool = False
  is_pending: bool = False

  def starts(self) -> Iterator[tuple[int, int]]:
    """Yields the task and trial of each episode that counts."""
    for task in sorted(self.trials):
      yield from zip(itertools.repeat(task), range(self.trials[task]))


class Request(NamedTuple):
  """What one command asked of one cell.

  Attributes:
    tasks: Which tasks.
    trials: How many starts of each, or at most how many.
    rule: What may stop it sooner.
    baseline: The baseline's digest, or an empty text if there is none.
  """

  tasks: tuple[int, ...]
  trials: int
  rule: sequential.Rule | None
  baseline: str


class Comparison:
  """Follows one condition against the baseline, a whole round at a time.

  Attributes:
    rounds: How many have been looked at.
    is_over: Whether those settle it, or are all that were asked for.
  """

  def __init__(self, cell: CellId, request: Request, least_rounds: int):
    """Begins before the first round, and stops at none under `least_rounds`."""
    assert request.rule is not None
    self._digest, self._suite = cell
    self._least_rounds = least_rounds
    self._request, self._rule = request, request.rule
    self._lost = self._gained = self._pairs = 0
    self.rounds, self.is_over = 0, False

  def advance(
    self, entries: Mapping[store.Key, store.Entry], before_run: float = math.inf
  ) -> None:
    """Takes in the rounds that are whole, from the commands before some."""
    while not self.is_over:
      outcomes = []
      for task in self._request.tasks:
        for digest in (self._request.baseline, self._digest):
          entry = entries.get(store.Key(digest, self._suite, task, self.rounds))
          if entry is None or entry.run >= before_run:
            return
          outcomes.append(entry.outcome)
      self._add_round(list(zip(outcomes[::2], outcomes[1::2], strict=True)))

  def _add_round(self, pairs: Sequence[tuple[str, str]]) -> None:
    self._lost += pairs.count(("success", "failure"))
    self._gained += pairs.count(("failure", "success"))
    self._pairs += sum("error" not in pair for pair in pairs)
    self.rounds += 1
    self.is_over = self.rounds == self._request.trials or (
      self.rounds >= self._least_rounds
      and self._rule.stops(self._lost, self._gained, self._pairs)
    )


class Tally:
  """Goes through a folder's commands in order, and finds what counts.

  Attributes:
    cells: Every cell that was asked for.
    comparisons: Those that the last command may stop.
  """

  def __init__(
    self,
    record: store.Record,
    upcoming: Mapping[CellId, Request] | None = None,
  ):
    """Tallies a folder, with a command that is about to be added, if any."""
    self._entries = record.entries
    self.cells: dict[CellId, Cell] = collections.defaultdict(Cell)
    self.comparisons: dict[CellId, Comparison] = {}
    # By cell and task: whether the last command that asked for it is done. So a
    # mistyped number of trials is forgotten once it has been corrected.
    self._is_done: dict[CellId, dict[int, bool]] = collections.defaultdict(dict)
    self._stored: dict[tuple[CellId, int, float], int] = {}

    manifest = record.manifest
    by_run = [requests(manifest, run) for run in manifest.runs]
    by_run += [dict(upcoming)] if upcoming else []
    for asked, limits in zip(by_run, _limits(by_run), strict=True):
      self.comparisons = {}
      # The baseline comes last, since it runs as long as the longest other.
      for cell, request in sorted(
        asked.items(), key=lambda item: item[0][0] == item[1].baseline
      ):
        self._add(cell, request, limits.get(cell, math.inf))
    self.cells = dict(self.cells)
    for cell, by_task in self._is_done.items():
      self.cells[cell].is_pending = not all(by_task.values())

  def _add(self, cell: CellId, request: Request, before_run: float) -> None:
    counted, is_baseline = self.cells[cell], cell[0] == request.baseline
    if request.rule is None:
      rounds = request.trials
      is_done = {
        task: self._trials_stored(cell, task, before_run) >= rounds
        for task in request.tasks
      }
      rounds *= all(is_done.values())
    else:
      follow = self._follow_others if is_baseline else self._follow
      rounds, is_over = follow(cell, request, before_run)
      is_done = dict.fromkeys(request.tasks, is_over)
    self._is_done[cell] |= is_done
    if not rounds:
      return
    fewest_before = min(counted.trials.get(task, 0) for task in request.tasks)
    for task in request.tasks:
      counted.trials[task] = max(rounds, counted.trials.get(task, 0))
    if request.rule is None:
      if counted.trials == dict.fromkeys(request.tasks, rounds):
        counted.rule, counted.stopped_early = None, False
    # A baseline that had every trial already owes its size to no outcome.
    elif not (is_baseline and fewest_before >= request.trials):
      counted.rule = request.rule
      counted.stopped_early = max(rounds, fewest_before) < request.trials

  def _follow(
    self, cell: CellId, request: Request, before_run: float
  ) -> tuple[int, bool]:
    """Returns the rounds that count of a condition, and whether it is over."""
    # A stop never takes back what the folder counted before.
    counted = self.cells[cell].trials
    least_rounds = max(counted.get(task, 0) for task in request.tasks)
    comparison = Comparison(cell, request, least_rounds)
    comparison.advance(self._entries, before_run)
    self.comparisons[cell] = comparison
    return comparison.rounds * comparison.is_over, comparison.is_over

  def _follow_others(
    self, cell: CellId, request: Request, before_run: float
  ) -> tuple[int, bool]:
    """Does the same for the baseline, which counts as far as any that ended."""
    others = [
      comparison
      for (_, suite), comparison in self.comparisons.items()
      if suite == cell[1]
    ]
    stored = min(
      self._trials_stored(cell, task, before_run) for task in request.tasks
    )
    ends = [
      other.rounds
      for other in others
      if other.is_over and other.rounds <= stored
    ]
    return max(ends, default=0), len(ends) == len(others)

  def _trials_stored(self, cell: CellId, task: int, before_run: float) -> int:
    """Returns how many of a task's first trials are all stored."""
    if (cell, task, before_run) not in self._stored:
      for trial in itertools.count():
        entry = self._entries.get(store.Key(*cell, task, trial))
        if entry is None or entry.run >= before_run:
          break
      self._stored[cell, task, before_run] = trial
    return self._stored[cell, task, before_run]


def requests_for(
  tasks: Mapping[CellId, Sequence[int]],
  trials: int,
  rule: sequential.Rule | None,
  baseline: str,
) -> dict[CellId, Request]:
  """Returns a command's requests, given the tasks that it asks of each cell."""
  tasks = {cell: own for cell, own in tasks.items() if own}
  # A baseline that is alone has nothing to wait for, and runs every trial.
  with_others = {suite for digest, suite in tasks if digest != baseline}
  return {
    (digest, suite): Request(
      tuple(own), trials, rule if suite in with_others else None, baseline
    )
    for (digest, suite), own in tasks.items()
  }


def requests(
  manifest: store.Manifest, run: Mapping[str, Any]
) -> dict[CellId, Request]:
  """Returns what one of a manifest's `runs` asked of each cell."""
  digests = [manifest.conditions[label] for label in run["conditions"]]
  tasks = {
    (digest, suite): manifest.tasks_asked(run, digest, suite)
    for suite in run["tasks"]
    for digest in digests
  }
  rule = sequential.Rule(**run[RULE]) if RULE in run else None
  baseline = manifest.conditions.get(BASELINE, "")
  return requests_for(tasks, run["trials"], rule, baseline)


def _limits(
  by_run: Sequence[Mapping[CellId, Request]],
) -> list[dict[CellId, int]]:
  """Returns, for each request, the next different one that stops early.

  Episodes from that command on cannot complete the earlier request. They may be
  surplus, and what counts must not depend on how much surplus there was.

  Args:
    by_run: The requests of each command.
  """
  limits: list[dict[CellId, int]] = []
  upcoming: dict[CellId, tuple[int, Request, int | None]] = {}
  for number, asked in reversed(list(enumerate(by_run))):
    limits.insert(0, {})
    for cell, request in asked.items():
      limit = None
      if cell in upcoming:
        later_number, later, its_limit = upcoming[cell]
        limit = its_limit if later == request else later_number
      if limit is not None:
        limits[0][cell] = limit
      if request.rule is not None:
        upcoming[cell] = (number, request, limit)
  return limits
