"""Says what a sweep will run, and how far it is."""

import logging
import sys
import time

import jax
import numpy as np
import tqdm

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import sequential
from vlatrace_jax.runs import bookkeeping
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import schedule as schedule_lib
from vlatrace_jax.storage import shards
from vlatrace_jax.system import compilation

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BEFORE_AN_ESTIMATE = 5

_log = logging.getLogger(__name__)


class _Pace:
  """Measures episodes a second, over the rounds that compiled nothing."""

  def __init__(self) -> None:
    self._seconds = self._episodes = 0.0
    # The time, the episodes done and the compilations, at the last round.
    self._last: tuple[float, float, int] | None = None

  def update(self, now: float, done: float) -> None:
    compilations = compilation.count()
    # The first round never counts: it reads weights and opens an environment.
    if self._last is not None:
      then, done_then, compilations_then = self._last
      if compilations == compilations_then:
        self._seconds += now - then
        self._episodes += done - done_then
    self._last = (now, done, compilations)

  def seconds_for(self, episodes: float) -> float | None:
    if self._seconds < _SECONDS_BEFORE_AN_ESTIMATE or self._episodes <= 0:
      return None
    return episodes * self._seconds / self._episodes


class Meter:
  """Counts episodes: as a bar on a terminal, or else as lines in a log."""

  def __init__(self, total: int):
    self._total, self._finished = total, 0
    self._started = time.monotonic()
    self._last_line = -float("inf")
    self._pace = _Pace()
    self._bar = None
    if sys.stderr.isatty() and _log.isEnabledFor(logging.INFO):
      self._bar = tqdm.tqdm(
        total=total, leave=False, bar_format="{percentage:3.0f}% |{bar}| {desc}"
      )

  def shorten(self, total: int) -> None:
    """Takes the number of episodes that is left once some are not needed."""
    self._total = total
    if self._bar is not None:
      self._bar.total = total

  def update(self, finished: int, under_way: float) -> None:
    """Adds newly finished episodes. Those under way count by their steps."""
    self._finished += finished
    now, done = time.monotonic(), self._finished + under_way
    self._pace.update(now, done)
    elapsed = tqdm.tqdm.format_interval(now - self._started)
    line = f"{self._finished}/{self._total} episodes, {elapsed} elapsed"
    if (left := self._pace.seconds_for(self._total - done)) is not None:
      line += f", about {tqdm.tqdm.format_interval(left)} left"
    if self._bar is not None:
      self._bar.n = done
      self._bar.set_description_str(line)
    elif now - self._last_line >= _SECONDS_BETWEEN_LINES or done >= self._total:
      self._last_line = now
      _log.info(line)

  def close(self) -> None:
    """Clears the bar."""
    if self._bar is not None:
      self._bar.close()


def announce(
  plan: plan_lib.Plan,
  books: bookkeeping.Bookkeeper,
  schedule: schedule_lib.Schedule,
  shard: shards.Shard,
) -> None:
  """Logs a sweep's settings and size, and warns of likely mistakes."""
  origins = plan.origins
  _log.info(
    "Checkpoint: %s", origins.get("checkpoint", plan.description.family)
  )
  for name, origin in origins.items():
    if name != "checkpoint":
      _log.info("  %s: %s", name, origin)
  settings = [
    f"{name}={value}"
    for name, value in plan.settings.items()
    if name not in origins
  ]
  _log.info("  %s", " ".join(settings))
  _log.info("  devices: %d x %s", jax.local_device_count(), devices.kind())
  _warn_of_idle_seed(plan)
  _log.info("%s", _size(plan, books, schedule, shard))
  if schedule.rule:
    _announce_rule(plan, schedule.rule, shard)
  for part in plan.suites:
    _announce_suite(plan, part)


def _size(
  plan: plan_lib.Plan,
  books: bookkeeping.Bookkeeper,
  schedule: schedule_lib.Schedule,
  shard: shards.Shard,
) -> str:
  conditions, trials = len(plan.distinct), plan.suites[0].trials
  tasks = sum(len(part.tasks) for part in plan.suites)
  total = plan.episode_count
  up_to = "up to " if total < conditions * tasks * trials else ""
  of_shard = (
    f"Of the {books.total} in shard {shard}, " if shard.total > 1 else ""
  )
  to_run, to_replay = (
    sum(map(schedule.is_waiting, keys))
    for keys in (books.missing, books.replays)
  )
  at_most = "at most " if schedule.rule and to_run else ""
  replays = f", {to_replay} to replay" if to_replay else ""
  return (
    f"{total} episodes: {conditions} distinct conditions "
    f"({len(plan.conditions)} labels) x {up_to}{tasks} tasks x {trials} trials."
    f" {of_shard}{books.total - len(books.missing)} are stored, "
    f"{at_most}{to_run} to run{replays}."
  )


def _announce_rule(
  plan: plan_lib.Plan, rule: sequential.Rule, shard: shards.Shard
) -> None:
  flag, by_cell = errors.option("stop_early"), schedule_lib.compared_tasks(plan)
  if not by_cell:
    _log.info("The baseline is alone here, so %s does not stop it.", flag)
    return
  pairs = plan.suites[0].trials * max(map(len, by_cell.values()))
  if not rule.stops(lost=0, gained=0, pairs=pairs):
    _log.warning(
      "%d pairs of episodes cannot show that a drop is under %g points of 100, "
      "even if no outcome changes. Raise %s or %s.",
      pairs,
      100 * rule.margin,
      errors.option("trials"),
      flag,
    )
  if shard.total > 1:
    _log.info(
      "A shard stops early only while the others write to the same folder."
    )


def _warn_of_idle_seed(plan: plan_lib.Plan) -> None:
  draws_noise = np.prod(plan.description.noise_shape) > 0
  draws_starts = any(
    isinstance(part.suite, env.SeededSuite) for part in plan.suites
  )
  if plan.settings["seed"] and not (draws_noise or draws_starts):
    _log.warning(
      "%s changes nothing here: this policy draws no noise, and these starts "
      "are fixed. Use %s or more %s for other episodes.",
      errors.option("seed"),
      errors.option("env_seed"),
      errors.option("trials"),
    )


def _announce_suite(plan: plan_lib.Plan, part: plan_lib.SuitePlan) -> None:
  benchmarks = {name.partition("_")[0] for name in plan.description.suites}
  if benchmarks and part.name.partition("_")[0] not in benchmarks:
    _log.warning(
      "%s was trained for %s, and will fail in %s whatever is knocked out. Did "
      "you forget %s?",
      plan.origins["checkpoint"],
      ", ".join(sorted(benchmarks)),
      part.name,
      errors.option("checkpoint"),
    )
  if unnorm_key := plan.suite_settings(part).get("unnorm_key"):
    _log.info("  %s: unnorm_key=%s", part.name, unnorm_key)
  caveats = [text for task in part.tasks for text in plan.caveats(part, task)]
  for caveat in dict.fromkeys(caveats):
    _log.warning(
      "%s will not be comparable with published results: %s.", part.name, caveat
    )
