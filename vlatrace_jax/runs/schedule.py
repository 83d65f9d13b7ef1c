"""The order of a sweep's episodes, and which of them are no longer needed."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
import itertools

from vlatrace_jax import sequential
from vlatrace_jax.runs import cells
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.storage import store

# Where tasks have scenes of their own, each visit to one costs a new
# environment. So a visit covers at least so many trials, and this share of all
# before it.
_LEAST_TRIALS_IN_A_VISIT = 2
_GROWTH_OF_VISITS = 0.25


class Schedule:
  """The episodes that one command has yet to begin.

  Attributes:
    rule: What stops its conditions early, if anything does.
    total: How many episodes it has begun, or may still begin.
  """

  def __init__(
    self,
    opened: opening.OpenedStudy,
    plan: plan_lib.Plan,
    record: store.Record,
    keys: Iterable[store.Key],
  ):
    """Drops at once what the folder shows to be needless.

    Args:
      opened: The sweep, which the folder's manifest does not list yet.
      plan: Its plan.
      record: Its folder, which gains episodes as they end.
      keys: What it would run if nothing stopped early.
    """
    self._record, self._baseline = record, _baseline(plan)
    self.rule = None
    self._comparisons: dict[str, dict[str, cells.Comparison]] = {}
    if (points := opened.study.stop_early) is not None:
      self.rule = sequential.Rule(
        margin=float(points) / 100,
        comparisons=count_comparisons(opened, plan, record),
      )
      requests = cells.requests_for(
        _tasks_by_cell(plan), plan.suites[0].trials, self.rule, self._baseline
      )
      followed = cells.Tally(record, requests).comparisons
      for (digest, suite), comparison in followed.items():
        self._comparisons.setdefault(suite, {})[digest] = comparison
    self._keys = list(keys)
    self.total = len(self._keys)
    self._waiting: dict[cells.CellId, set[store.Key]]
    self._waiting = collections.defaultdict(set)
    for key in self._keys:
      self._waiting[key[:2]].add(key)
    self._stopped: set[cells.CellId] = set()
    self.update()

  def is_waiting(self, key: store.Key) -> bool:
    """Returns whether an episode is needed, and has not begun."""
    return key in self._waiting[key[:2]]

  def update(self) -> None:
    """Looks at the rounds that have become whole."""
    for suite, by_digest in self._comparisons.items():
      for digest, comparison in by_digest.items():
        comparison.advance(self._record.entries)
        if comparison.is_over:
          self._stop((digest, suite), comparison.rounds)
      if all(comparison.is_over for comparison in by_digest.values()):
        longest = max(comparison.rounds for comparison in by_digest.values())
        self._stop((self._baseline, suite), longest)

  def visits(
    self, suite: str, scenes: Sequence[Sequence[int]], slots: Callable[[], int]
  ) -> Iterator[tuple[Sequence[int], Iterator[store.Key]]]:
    """Yields the tasks of each environment to open, with its episodes.

    Both are drawn as late as can be, so that they follow `update`.

    Args:
      suite: Which one.
      scenes: Its tasks, in groups that share an environment.
      slots: Returns how many episodes run at once, as far as that is known.
    """
    keys = [key for key in self._keys if key.suite == suite]
    blocks: Iterable[list[store.Key]] = [keys]
    if suite in self._comparisons:
      keys.sort(key=lambda key: key.trial)
      if len(scenes) > 1:  # A round is whole only once every scene has run it.
        blocks = self._blocks(keys, lambda: slots() * len(scenes))
    for block in blocks:
      for tasks in scenes:
        own = [key for key in block if key.task in tasks]
        if any(map(self.is_waiting, own)):
          yield tasks, self._begin(own)

  def _blocks(
    self, keys: Sequence[store.Key], least_size: Callable[[], int]
  ) -> Iterator[list[store.Key]]:
    """Splits episodes into a few rounds at a time, enough to fill a batch."""
    block: list[store.Key] = []
    for trial, in_round in itertools.groupby(keys, lambda key: key.trial):
      block += filter(self.is_waiting, in_round)
      if block:
        first = block[0].trial
        span = max(_LEAST_TRIALS_IN_A_VISIT, _GROWTH_OF_VISITS * first)
        if trial + 1 - first >= span and len(block) >= least_size():
          yield block
          block = []
    yield block

  def _begin(self, keys: Iterable[store.Key]) -> Iterator[store.Key]:
    for key in filter(self.is_waiting, keys):
      self._waiting[key[:2]].remove(key)
      yield key

  def _stop(self, cell: cells.CellId, rounds: int) -> None:
    if cell not in self._stopped:
      self._stopped.add(cell)
      needless = {key for key in self._waiting[cell] if key.trial >= rounds}
      self._waiting[cell] -= needless
      self.total -= len(needless)


def compared_tasks(plan: plan_lib.Plan) -> dict[cells.CellId, list[int]]:
  """Returns the tasks of each cell of a sweep but the baseline's."""
  baseline = _baseline(plan)
  return {
    (digest, suite): tasks
    for (digest, suite), tasks in _tasks_by_cell(plan).items()
    if tasks and digest != baseline
  }


def count_comparisons(
  opened: opening.OpenedStudy, plan: plan_lib.Plan, record: store.Record
) -> int:
  """Returns how many tests a sweep's folder will correct together."""
  together = {*compared_tasks(plan), *opened.cells_of_other_sweeps}
  # Otherwise the earlier commands are about to be forgotten.
  if record.entries or record.other_shards_active:
    for run in record.manifest.runs:
      for cell, request in cells.requests(record.manifest, run).items():
        if cell[0] != request.baseline:
          together.add(cell)
  return max(1, len(together))


def _baseline(plan: plan_lib.Plan) -> str:
  """Returns the baseline's digest, or an empty text if there is none."""
  digests = {condition.label: condition.digest for condition in plan.conditions}
  return digests.get(cells.BASELINE, "")


def _tasks_by_cell(plan: plan_lib.Plan) -> dict[cells.CellId, list[int]]:
  return {
    (digest, part.name): [
      task for task in part.tasks if condition.applies_to(part.name, task)
    ]
    for part in plan.suites
    for digest, condition in plan.distinct.items()
  }
