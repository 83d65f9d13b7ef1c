"""What sweeps would cost and could find, from a few seconds on this machine."""

import collections
from collections.abc import Generator, Iterable, Sequence
import contextlib
import itertools
import statistics
import time
from typing import NamedTuple

import jax
import psutil

from vlatrace_jax import sequential
from vlatrace_jax.runs import cells
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import pairing
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import power
from vlatrace_jax.runs import schedule as schedule_lib
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import store

_LEAST_TIMED_REPLANS = 2
_MOST_REFILLS = 8
_SECONDS_FOR_WHOLE_EPISODES = 15


class Baseline(NamedTuple):
  """How a policy does when it is left alone.

  Attributes:
    rate: Its success.
    length: Of a success, as a share of the step limit.
    episodes: How many these were seen in. With none they are assumed.
  """

  rate: float = 0.9
  length: float = 0.5
  episodes: int = 0

  @classmethod
  def of(cls, endings: Sequence[tuple[bool, float]]) -> "Baseline":
    """Takes whether each of some episodes succeeded, and its length."""
    lengths = [length for succeeded, length in endings if succeeded]
    return cls(
      # Laplace's rule: a few successes do not show that it never fails.
      rate=(len(lengths) + 1) / (len(endings) + 2),
      length=statistics.fmean(lengths or [1]),
      episodes=len(endings),
    )

  @property
  def mean_length(self) -> float:
    """Of all its episodes. A failure runs to the limit."""
    return self.rate * self.length + 1 - self.rate


class Speed(NamedTuple):
  """What one sweep was measured to need.

  Attributes:
    seconds_per_step: For one episode, in a full batch.
    host_bytes: The memory of this process and its workers.
    device_bytes: The peak on an accelerator, if there is one.
    baseline: As seen, if there was time for whole episodes.
  """

  seconds_per_step: float
  host_bytes: int
  device_bytes: int | None
  baseline: Baseline | None = None


class _CellWork(NamedTuple):
  """The episodes that a cell lacks, in one shard."""

  episodes: int
  max_steps: int
  tasks: int
  trials: int
  rule: sequential.Rule | None
  is_baseline: bool


class Work:
  """The work of sweeps in turn. Later ones reuse the episodes of earlier ones.

  Attributes:
    max_steps: Of the episodes to run, if none stops or succeeds early.
    new_episodes: How many those are.
  """

  def __init__(self) -> None:
    self.max_steps = self.new_episodes = 0
    self._records: dict[object, store.Record] = {}
    self._planned: dict[object, set[store.Key]] = collections.defaultdict(set)
    self._cells: list[_CellWork] = []
    # The pairs, the comparisons in the folder and the margin of every test.
    self._tests: set[tuple[int, int, float | None]] = set()

  def add(self, opened: opening.OpenedStudy, plan: plan_lib.Plan) -> int:
    """Adds the next sweep, and returns how many episodes it asks for."""
    record = self._record(opened)
    plan.check_fits(record)
    planned, trials = self._planned[record.folder], plan.suites[0].trials
    keys = list(filter(opened.study.own_shard.holds, plan.keys()))
    new = [
      key for key in keys if key not in record.entries and key not in planned
    ]
    schedule = schedule_lib.Schedule(opened, plan, record, new)
    new = list(filter(schedule.is_waiting, new))
    planned.update(new)

    compared = schedule_lib.compared_tasks(plan)
    limits = {part.name: part.max_steps for part in plan.suites}
    for cell, count in collections.Counter(key[:2] for key in new).items():
      self._add_cell(
        _CellWork(
          episodes=count,
          max_steps=limits[cell[1]],
          tasks=len(compared.get(cell, ())),
          trials=trials,
          rule=schedule.rule,
          is_baseline=cell not in compared,
        )
      )
    if any(one.label == cells.BASELINE for one in plan.conditions):
      comparisons = schedule_lib.count_comparisons(opened, plan, record)
      margin = schedule.rule.margin if schedule.rule else None
      for tasks in compared.values():
        self._tests.add((len(tasks) * trials, comparisons, margin))
    return len(keys)

  def add_baselines(self, step_limits: Iterable[int]) -> None:
    """Adds episodes that are in no sweep."""
    for limit in step_limits:
      self._add_cell(
        _CellWork(1, limit, tasks=1, trials=1, rule=None, is_baseline=True)
      )

  def stored_baseline(self, opened: opening.OpenedStudy) -> Baseline | None:
    """Returns what a sweep's folder knows of the baseline in its suites."""
    record, names = self._record(opened), {one.name for one in opened.suites}
    endings = [
      (
        pairing.succeeded(entry),
        entry.steps / record.manifest.suites[suite]["max_steps"],
      )
      for (label, suite), entries in pairing.Outcomes(record).cells.items()
      if label == cells.BASELINE and suite in names
      for entry in pairing.without_errors(entries)
    ]
    return Baseline.of(endings) if endings else None

  def likely(self, baseline: Baseline) -> tuple[int, int]:
    """Returns the episodes and steps, were half of the conditions harmless.

    The other half are taken to fail every time.

    Args:
      baseline: How the harmless ones do.
    """
    episodes = steps = 0.0
    for cell in self._cells:
      cases = [(0.0, baseline.mean_length)]
      cases += [] if cell.is_baseline else [(baseline.rate, 1.0)]
      for drop, length in cases:
        count = cell.episodes / len(cases)
        if cell.rule and not cell.is_baseline:
          rounds = power.typical_rounds(
            cell.rule,
            tasks=cell.tasks,
            trials=cell.trials,
            rate=baseline.rate,
            drop=drop,
          )
          # The next round is under way by the time that this one is whole.
          count *= min(1, (rounds + 1) / cell.trials)
        episodes += count
        steps += count * length * cell.max_steps
    return round(episodes), round(steps)

  def smallest_drops(self, baseline: Baseline) -> dict[int, int | None]:
    """Returns `power.smallest_drop` for each number of pairs, most first."""
    return {
      pairs: power.smallest_drop(
        pairs, rate=baseline.rate, comparisons=comparisons, margin=margin
      )
      for pairs, comparisons, margin in sorted(
        self._tests, key=lambda test: (-test[0], test[1])
      )
    }

  def _add_cell(self, cell: _CellWork) -> None:
    self._cells.append(cell)
    self.new_episodes += cell.episodes
    self.max_steps += cell.episodes * cell.max_steps

  def _record(self, opened: opening.OpenedStudy) -> store.Record:
    if (folder := opened.study.folder) not in self._records:
      self._records[folder] = store.read(folder)
    return self._records[folder]


def measure_speed(plan: plan_lib.Plan, slots: int | None) -> Speed:
  """Runs a sweep's first scene for some seconds, and stores nothing."""
  part = plan.suites[0]
  actor = plan.actors[part.name]
  tasks = part.suite.group_by_scene(part.tasks)[0]
  by_label = {condition.label: condition for condition in plan.conditions}
  condition = by_label.get(cells.BASELINE, plan.conditions[0])
  starts = [(task, trial) for trial in range(part.trials) for task in tasks]
  least_steps = _LEAST_TIMED_REPLANS * actor.description.replan_steps
  environment = plan.open_environment(part, tasks, slots)
  # Successes finish first, so only a batch that has all ended tells the rate.
  first_batch = [
    rollout.Episode(condition, *start) for start in starts[: environment.slots]
  ]
  # More keep the batch full meanwhile, as in a sweep.
  more = (
    rollout.Episode(condition, *start)
    for start in itertools.islice(
      itertools.cycle(starts), _MOST_REFILLS * environment.slots
    )
  )
  awaited, ended, steps_ended = set(map(id, first_batch)), [], 0

  def roll_out(
    episodes: Iterable[rollout.Episode], max_steps: int
  ) -> Generator[rollout.Round, None, None]:
    return rollout.run(
      actor, part.suite, environment, episodes, seed=0, max_steps=max_steps
    )

  with contextlib.closing(environment):
    list(roll_out(first_batch[:1], max_steps=1))  # Compile before timing.
    started = time.perf_counter()
    rounds = roll_out(itertools.chain(first_batch, more), part.max_steps)
    with contextlib.closing(rounds):
      for finished, under_way in rounds:
        seconds = time.perf_counter() - started
        steps_ended += sum(result.steps for result in finished)
        steps = steps_ended + under_way * part.max_steps
        ended += [one for one in finished if id(one.episode) in awaited]
        if len(ended) == len(first_batch) or (
          seconds > _SECONDS_FOR_WHOLE_EPISODES
          and steps >= least_steps * environment.slots
        ):
          break
      processes = [psutil.Process(), *psutil.Process().children()]
      host_bytes = sum(process.memory_info().rss for process in processes)
  endings = [
    (result.outcome == "success", result.steps / part.max_steps)
    for result in ended
  ]
  is_seen = len(ended) == len(first_batch) and cells.BASELINE in by_label
  device_memory = jax.local_devices()[0].memory_stats() or {}
  return Speed(
    seconds_per_step=seconds / max(1, steps),
    host_bytes=host_bytes,
    device_bytes=device_memory.get("peak_bytes_in_use"),
    baseline=Baseline.of(endings) if is_seen else None,
  )
