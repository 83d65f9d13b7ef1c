"""Plays what a run folder lacks, and publishes results as they come."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import functools
import itertools
import logging
import time
from typing import Any

from vlatrace_jax import env
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import progress
from vlatrace_jax.runs import tables
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store

# Tables and the report are rewritten whole, so each waits this many times as
# long as it last took. The journal has every episode at once.
_PATIENCE = 20
_FIRST_REPORT_AFTER = 120  # Seconds.

_log = logging.getLogger(__name__)


class Job:
  """The work that one plan has left in one folder.

  Attributes:
    episodes: How many of the plan's are in its shard.
    missing: Those that the folder lacks.
    replays: Stored episodes that must be played again, to be filmed or to have
      their attention recorded.
  """

  def __init__(
    self,
    plan: plan_lib.Plan,
    writer: store.Writer,
    films: int,
    shard: shards.Shard,
  ):
    self._plan, self._writer = plan, writer
    keys, folder = list(plan.keys()), writer.folder
    filmed = artifacts.first_ones(keys, films)
    # Each condition's first episode, and the baseline's beside it.
    firsts = {key[:2]: key for key in reversed(keys)}.values()
    baseline = plan.digests.get("baseline", "")
    self._keepers: list[artifacts.ArtifactWriter] = [
      artifacts.Videos(
        folder,
        {key: plan.distinct[key.condition_digest].label for key in filmed},
      ),
      artifacts.Stills(
        folder,
        [*firsts, *(key._replace(condition_digest=baseline) for key in firsts)],
      ),
    ]
    if plan.attention:
      viewed = artifacts.first_ones(keys, plan.attention["views"])
      self._keepers.append(artifacts.Recordings(folder, plan.attention, viewed))
    keys = list(filter(shard.holds, keys))
    self.episodes = len(keys)
    self.missing = [key for key in keys if key not in writer.entries]
    self.replays = [
      key
      for key in keys
      if key in writer.entries
      and any(it.lacks(writer.entries[key]) for it in self._keepers)
    ]
    self._open: list[tuple[acting.Actor, env.Env]] = []
    self._setup: dict[str, Any] = {}
    self._patience = _PATIENCE * shard.total  # Shards take turns to publish.
    self._unpublished = False
    self._tables_due = 0.0
    self._report_due = time.monotonic() + _FIRST_REPORT_AFTER
    self._cells_reported = 0

  def run(
    self,
    actors: Mapping[str, acting.Actor],
    slots: int | None,
    number: int,
    report: Callable[[store.Record], object],
  ) -> None:
    """Does the work.

    Args:
      actors: One for each suite.
      slots: How many episodes run at once, if not the engine's default.
      number: This command's place among the manifest's `runs`.
      report: Is called now and then.
    """
    self._slots, self._number, self._report = slots, number, report
    meter = progress.Meter(len(self.replays) + len(self.missing))
    # Suites that share a policy share its batches too.
    by_actor = itertools.groupby(
      self._plan.parts, lambda part: actors[part.suite.name]
    )
    try:
      for actor, (*parts,) in by_actor:
        with self._plan.holding_weights(self._writer, parts):
          self._play(actor, parts, meter)
    finally:
      meter.close()
      with self._writer.lock():
        self._note_setup()
        tables.publish(tables.results(self._writer))

  def _play(
    self,
    actor: acting.Actor,
    parts: Sequence[plan_lib.Part],
    meter: progress.Meter,
  ) -> None:
    scenes = (scene for part in parts for scene in self._scenes(actor, part))
    seed = self._plan.settings["seed"]
    with contextlib.ExitStack() as cleaning:
      cleaning.callback(actor.release)
      for keeper in self._keepers:
        cleaning.callback(keeper.discard)
      rounds = rollout.run_scenes(actor, scenes, seed=seed)
      cleaning.enter_context(contextlib.closing(rounds))
      for endings, under_way in rounds:
        if not self._setup.get("renderer"):
          self._note_setup()
        self._store([self._entry(ending) for ending in endings])
        meter.update(len(endings), under_way)

  def _scenes(
    self, actor: acting.Actor, part: plan_lib.Part
  ) -> Iterator[rollout.SceneEpisodes]:
    # Worlds are built for all requested tasks, to be the same on a resume.
    for tasks in part.suite.group_by_scene(part.tasks):
      if keys := [
        key
        for key in self.replays + self.missing
        if key.suite == part.suite.name and key.task in tasks
      ]:
        yield rollout.SceneEpisodes(
          part.suite,
          functools.partial(self._opened, actor, part, tasks),
          functools.partial(self._episodes, actor, part.suite, keys),
          part.max_steps,
        )

  @contextlib.contextmanager
  def _opened(
    self, actor: acting.Actor, part: plan_lib.Part, tasks: Sequence[int]
  ) -> Iterator[env.Env]:
    with contextlib.closing(self._plan.open(part, tasks, self._slots)) as world:
      self._open.append((actor, world))
      try:
        yield world
      finally:
        self._look_at_setup()
        self._open = [it for it in self._open if it[1] is not world]

  def _episodes(
    self,
    actor: acting.Actor,
    suite: env.Suite,
    keys: Sequence[store.Key],
    world: env.Env,
  ) -> Iterator[rollout.Episode]:
    stage = artifacts.Stage(actor, suite, world)
    for key in keys:
      episode = self._plan.episode(key)
      for keeper in self._keepers:
        episode = keeper.attach(key, episode, stage)
      yield episode

  def _look_at_setup(self) -> None:
    for actor, world in self._open:
      self._setup |= {
        "batch_size": world.slots,
        "policy_batch_size": actor.batch_size,
      }
      if renderer := dict(world.describe()):
        self._setup["renderer"] = renderer

  def _note_setup(self) -> None:
    before = dict(self._setup)
    self._look_at_setup()
    if self._setup != before or not self._open:
      with self._writer.lock():
        self._writer.manifest.runs[self._number] |= self._setup
        self._writer.save_manifest()

  def _store(self, entries: Sequence[store.Entry]) -> None:
    self._writer.add(entries)
    for entry in entries:
      as_stored = self._ends_as_stored(entry)
      for keeper in self._keepers:
        if as_stored:
          keeper.finish(entry)
        else:
          keeper.drop(entry.key)
    self._unpublished |= bool(entries)
    if self._unpublished and time.monotonic() >= self._tables_due:
      with self._writer.lock():
        self._publish()

  def _entry(self, ending: rollout.EpisodeResult) -> store.Entry:
    episode, suite = ending.episode, ending.suite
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
      device=ending.device,
      error=ending.error,
      start=suite.fingerprint(episode.task, episode.trial),
      run=self._number,
      reached=ending.verdict.reached if ending.verdict else None,
      touched=ending.verdict.touched if ending.verdict else None,
    )

  def _ends_as_stored(self, played: store.Entry) -> bool:
    stored = self._writer.entries[played.key]
    alike = (stored.outcome, stored.steps) == (played.outcome, played.steps)
    if not alike:
      _log.warning(
        "The replay of %s task %d trial %d under %s ended otherwise than the "
        "stored episode (%s after %d steps), which stays as it is. The "
        "replay's video and attention are not kept. `vlatrace selftest` checks "
        "whether episodes repeat on this machine.",
        *played.key[1:],
        self._plan.distinct[played.knockout].label,
        stored.outcome,
        stored.steps,
      )
    return alike

  def _publish(self) -> None:
    started = time.monotonic()
    results = tables.results(self._writer)
    tables.publish(results)
    self._unpublished, now = False, time.monotonic()
    self._tables_due = now + self._patience * (now - started)
    if len(results.summary) != self._cells_reported and now >= self._report_due:
      self._report(self._writer)
      self._cells_reported = len(results.summary)
      self._report_due = now + self._patience * (time.monotonic() - now)
