"""Plays what a run folder lacks, and publishes results as they come."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import logging
import time

from vlatrace_jax import acting
from vlatrace_jax import env
from vlatrace_jax import rollout
from vlatrace_jax.runs import keepsakes
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import progress
from vlatrace_jax.runs import store
from vlatrace_jax.runs import tables

# Tables and the report are rewritten whole, so each waits this many times as
# long as it last took. The journal has every episode at once.
_PATIENCE = 20
_FIRST_REPORT_AFTER = 120  # Seconds.

_log = logging.getLogger(__name__)


class Job:
  """The work that one plan has left in one folder.

  Attributes:
    missing: The episodes that the folder lacks.
    replays: Stored episodes that must be played again, to be filmed or to have
      their attention recorded.
  """

  def __init__(self, plan: plan_lib.Plan, writer: store.Writer, films: int):
    self._plan, self._writer = plan, writer
    keys, folder = list(plan.keys()), writer.folder
    filmed = keepsakes.first_ones(keys, films)
    # Each condition's first episode, and the baseline's beside it.
    firsts = {key[:2]: key for key in reversed(keys)}.values()
    baseline = plan.digests.get("baseline", "")
    self._keepers: list[keepsakes.Keeper] = [
      keepsakes.Films(
        folder, {key: plan.distinct[key.knockout].label for key in filmed}
      ),
      keepsakes.Stills(
        folder, [*firsts, *(key._replace(knockout=baseline) for key in firsts)]
      ),
    ]
    if plan.attention:
      viewed = keepsakes.first_ones(keys, plan.attention["views"])
      self._keepers.append(keepsakes.Recordings(folder, plan.attention, viewed))
    self.missing = [key for key in keys if key not in writer.entries]
    self.replays = [
      key
      for key in keys
      if key in writer.entries
      and any(it.lacks(writer.entries[key]) for it in self._keepers)
    ]
    self._unpublished = False
    self._tables_due = 0.0
    self._report_due = time.monotonic() + _FIRST_REPORT_AFTER
    self._cells_reported = 0

  def run(
    self,
    actors: Mapping[str, acting.Actor],
    slots: int | None,
    report: Callable[[store.Record], object],
  ) -> None:
    """Does the work, one scene at a time, and calls `report` now and then."""
    keys, self._report = self.replays + self.missing, report
    meter = progress.Meter(len(keys))
    try:
      for part in self._plan.parts:
        mine = [key for key in keys if key.suite == part.suite.name]
        with self._plan.holding_weights(self._writer, part):
          self._play_suite(actors[part.suite.name], part, mine, slots, meter)
    finally:
      meter.close()
      self._writer.save_manifest()
      tables.publish(tables.results(self._writer))

  def _play_suite(
    self,
    actor: acting.Actor,
    part: plan_lib.Part,
    keys: Sequence[store.Key],
    slots: int | None,
    meter: progress.Meter,
  ) -> None:
    # Worlds are built for all requested tasks, to be the same on a resume.
    for tasks in part.suite.group_by_scene(part.tasks):
      if in_scene := [key for key in keys if key.task in tasks]:
        world = self._plan.open(part, tasks, slots)
        with contextlib.closing(world):
          stage = keepsakes.Stage(actor, part.suite, world)
          self._play(stage, part.max_steps, in_scene, meter)

  def _play(
    self,
    stage: keepsakes.Stage,
    max_steps: int,
    keys: Sequence[store.Key],
    meter: progress.Meter,
  ) -> None:
    writer, world = self._writer, stage.world
    rounds = rollout.play(
      *stage,
      (self._episode(key, stage) for key in keys),
      seed=self._plan.settings["seed"],
      max_steps=max_steps,
    )
    run = writer.manifest.runs[-1]
    try:
      for endings, under_way in rounds:
        first_round = not run["renderer"]
        run |= {"renderer": dict(world.describe()), "batch_size": world.slots}
        if first_round:
          writer.save_manifest()
        entries = [self._entry(stage.suite, ending) for ending in endings]
        writer.add(e for e in entries if e.key not in writer.entries)
        for entry in entries:
          self._check_replay(entry)
          for keeper in self._keepers:
            keeper.finish(entry)
        self._unpublished |= bool(entries)
        self._publish_if_due()
        meter.update(len(endings), under_way)
    finally:
      for keeper in self._keepers:
        keeper.discard()

  def _episode(self, key: store.Key, stage: keepsakes.Stage) -> rollout.Episode:
    episode = self._plan.episode(key)
    for keeper in self._keepers:
      episode = keeper.attach(key, episode, stage)
    return episode

  def _entry(self, suite: env.Suite, ending: rollout.Ending) -> store.Entry:
    episode, runs = ending.episode, self._writer.manifest.runs
    x, y, z = ending.hand.tolist()
    return store.Entry(
      knockout=self._plan.digests[episode.condition.label],
      suite=suite.name,
      task=episode.task,
      trial=episode.trial,
      outcome=ending.outcome,
      steps=ending.steps,
      hand_x=x,
      hand_y=y,
      hand_z=z,
      device=runs[-1]["device"],
      error=ending.error,
      start=suite.fingerprint(episode.task, episode.trial),
      run=len(runs) - 1,
      reached=ending.verdict.reached if ending.verdict else None,
      touched=ending.verdict.touched if ending.verdict else None,
    )

  def _check_replay(self, played: store.Entry) -> None:
    stored = self._writer.entries[played.key]
    if (stored.outcome, stored.steps) != (played.outcome, played.steps):
      _log.warning(
        "The replay of %s task %d trial %d under %s ended otherwise than the "
        "stored episode (%s after %d steps), which stays as it is.",
        *played.key[1:],
        self._plan.distinct[played.knockout].label,
        *(stored.outcome, stored.steps),
      )

  def _publish_if_due(self) -> None:
    started = time.monotonic()
    if not self._unpublished or started < self._tables_due:
      return
    results = tables.results(self._writer)
    tables.publish(results)
    self._unpublished, now = False, time.monotonic()
    self._tables_due = now + _PATIENCE * (now - started)
    if len(results.summary) != self._cells_reported and now >= self._report_due:
      self._report(self._writer)
      self._cells_reported = len(results.summary)
      self._report_due = now + _PATIENCE * (time.monotonic() - now)
