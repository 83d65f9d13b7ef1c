"""Plays what a run folder lacks, and publishes results as they come."""

from collections.abc import Mapping, Sequence
import contextlib
import logging
import time

from vlatrace_jax import acting
from vlatrace_jax import env
from vlatrace_jax import rollout
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import progress
from vlatrace_jax.runs import report
from vlatrace_jax.runs import store
from vlatrace_jax.runs import tables
from vlatrace_jax.runs import videos

# Tables and the report are rewritten whole, so each waits this many times as
# long as it last took. The journal has every episode at once.
_PATIENCE = 20

_log = logging.getLogger(__name__)


class Job:
  """The work that one plan has left in one folder.

  Attributes:
    missing: The episodes that the folder lacks.
    replays: Stored episodes that must be played again to be filmed.
  """

  def __init__(self, plan: plan_lib.Plan, writer: store.Writer, films: int):
    self._plan, self._writer = plan, writer
    keys = list(plan.keys())
    # Conditions side by side, and every task before a second trial.
    chosen = sorted(keys, key=lambda key: (key.trial, key.task))[:films]
    names = {
      key: videos.stem(plan.distinct[key.knockout].label, *key[1:])
      for key in chosen
    }
    self._to_film = {
      key: name
      for key, name in names.items()
      if not videos.exists(writer.folder, name)
    }
    self.missing = [key for key in keys if key not in writer.entries]
    self.replays = [key for key in self._to_film if key in writer.entries]
    self._unpublished = False
    self._tables_due = self._report_due = 0.0
    self._cells_reported = 0

  def run(
    self, actors: Mapping[str, acting.Actor], slots: int | None
  ) -> tables.Results:
    """Does the work, one scene at a time, and returns all the folder holds."""
    keys = self.replays + self.missing
    meter = progress.Meter(len(keys))
    try:
      for part in self._plan.parts:
        mine = [key for key in keys if key.suite == part.suite.name]
        with self._plan.holding_weights(self._writer, part):
          self._play_suite(actors[part.suite.name], part, mine, slots, meter)
    finally:
      meter.close()
      results = tables.results(self._writer)
      self._writer.save_manifest()
      tables.publish(results)
      report.publish(self._writer, results)
    return results

  def _play_suite(
    self,
    actor: acting.Actor,
    part: plan_lib.Part,
    keys: Sequence[store.Key],
    slots: int | None,
    meter: progress.Meter,
  ) -> None:
    physics = self._plan.settings["physics"]
    # Worlds are built for all requested tasks, to be the same on a resume.
    for tasks in part.suite.group_by_scene(part.tasks):
      if in_scene := [key for key in keys if key.task in tasks]:
        world = part.suite.open(tasks, physics=physics, slots=slots)
        with contextlib.closing(world):
          self._play(actor, part, world, in_scene, meter)

  def _play(
    self,
    actor: acting.Actor,
    part: plan_lib.Part,
    world: env.Env,
    keys: Sequence[store.Key],
    meter: progress.Meter,
  ) -> None:
    plan, writer = self._plan, self._writer
    films = {
      key: videos.Film(writer.folder, name, world.steps_per_second)
      for key, name in self._to_film.items()
    }
    episodes = (
      rollout.Episode(plan.distinct[k.knockout], k.task, k.trial, films.get(k))
      for k in keys
    )
    rounds = rollout.play(
      actor,
      part.suite,
      world,
      episodes,
      seed=plan.settings["seed"],
      max_steps=part.max_steps,
    )
    run = writer.manifest.runs[-1]
    try:
      for endings, under_way in rounds:
        first_round = not run["renderer"]
        run |= {"renderer": dict(world.describe()), "batch_size": world.slots}
        if first_round:
          writer.save_manifest()
        entries = [self._entry(part.suite, ending) for ending in endings]
        writer.add(e for e in entries if e.key not in writer.entries)
        for entry in entries:
          if entry.key in films:
            films[entry.key].publish(entry.outcome)
            self._check_replay(entry)
        self._unpublished |= bool(entries)
        self._publish_if_due()
        meter.update(len(endings), under_way)
    finally:
      for film in films.values():
        film.discard()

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
    )

  def _check_replay(self, filmed: store.Entry) -> None:
    stored = self._writer.entries[filmed.key]
    if (stored.outcome, stored.steps) != (filmed.outcome, filmed.steps):
      _log.warning(
        "The video %s is a replay that ended otherwise than the stored episode "
        "(%s after %d steps), which stays as it is.",
        self._to_film[filmed.key],
        stored.outcome,
        stored.steps,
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
      report.publish(self._writer, results)
      self._cells_reported = len(results.summary)
      self._report_due = now + _PATIENCE * (time.monotonic() - now)
