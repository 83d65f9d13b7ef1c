"""Rolls out what a run folder lacks, and publishes results as they come."""

from collections.abc import Callable, Iterable, Iterator, Sequence
import contextlib
import functools
import itertools
import time
from typing import Any

from vlatrace_jax import env
from vlatrace_jax.runs import bookkeeping
from vlatrace_jax.runs import cells
from vlatrace_jax.runs import equivalents
from vlatrace_jax.runs import examples
from vlatrace_jax.runs import goal_labels
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import progress
from vlatrace_jax.runs import schedule
from vlatrace_jax.runs import tables
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories
from vlatrace_jax.storage import videos
from vlatrace_jax.system import files

# Writes a folder's report, and returns its results with the report's tables.
Report = Callable[[store.Record], tables.Results]

_SECONDS_BEFORE_FIRST_REPORT = 120


def run(
  opened: opening.OpenedStudy, *, report: Report | None
) -> tables.Results:
  """Runs a sweep, skipping what its folder holds.

  Args:
    opened: What to run.
    report: If given, it is called now and then, and by the last shard to end.

  Returns:
    All that the folder holds.
  """
  study = opened.study
  if study.videos:
    videos.encoder()
  plan, stored = opened.plan, store.read_settings(study.folder)
  # Defaults follow a folder's settings, which may be newer than the plan.
  if plan is None or (stored and stored != plan.settings):
    plan = planning.prepare(opened, stored)
  with shards.writing(study.folder, study.own_shard) as writer:
    job = _Job(opened, plan, writer, report)
    try:
      job.run()
    except BaseException:
      with contextlib.suppress(Exception):  # The first fault is the one to see.
        job.leave()
      raise
    return job.leave(is_done=True)


class _Job:
  """The work that one plan has left in one folder."""

  def __init__(
    self,
    opened: opening.OpenedStudy,
    plan: plan_lib.Plan,
    writer: store.Writer,
    report: Report | None,
  ):
    """Adds the plan to the folder's manifest, or refuses the folder."""
    study = opened.study
    self._study, self._plan = study, plan
    self._writer, self._report = writer, report
    shard = study.own_shard
    with writer.lock():
      plan.check_fits(writer)
    self._books = bookkeeping.Bookkeeper(
      writer,
      list(plan.keys()),
      plan.distinct,
      attention=plan.attention,
      videos=study.videos,
      shard=shard,
    )
    with writer.lock():
      self._schedule = schedule.Schedule(
        opened, plan, writer, self._books.replays + self._books.missing
      )
    progress.announce(plan, self._books, self._schedule, shard)
    self._run_number = self._add_to_manifest(shard)
    self._open_environments: list[tuple[acting.Actor, env.Env]] = []
    self._setup: dict[str, Any] = {}  # The batch sizes and renderer in use.
    self._report_throttle = bookkeeping.Throttle(
      shard, first_after=_SECONDS_BEFORE_FIRST_REPORT
    )
    self._cells_reported = 0
    self._copier = equivalents.Copier(plan, writer)

  def run(self) -> None:
    """Rolls out the missing episodes and the replays."""
    books, plan = self._books, self._plan
    meter = progress.Meter(self._schedule.total)
    # Suites that share a policy share its batches too.
    by_actor = itertools.groupby(
      plan.suites, lambda part: plan.actors[part.name]
    )
    try:
      for actor, group in by_actor:
        parts = list(group)
        with plan.holding_weights(self._writer, parts):
          self._roll_out(actor, parts, meter)
          self._store([])  # Copies that came after the last round.
    finally:
      meter.close()
      with self._writer.lock():
        self._save_setup()
        books.publish()

  def leave(self, *, is_done: bool = False) -> tables.Results:
    """Returns the results. The last shard to leave writes the report."""
    with self._writer.lock():
      self._writer.leave()
      if is_done and not self._writer.other_shards_active:
        examples.keep(self._plan, self._writer, self._study.batch_size)
      if self._report is None or self._writer.other_shards_active:
        return tables.results(self._writer)
      return self._report(self._writer)

  def _add_to_manifest(self, shard: shards.Shard) -> int:
    """Returns this command's place among the manifest's `runs`."""
    study, plan, writer = self._study, self._plan, self._writer
    # Read the weights before taking the lock, which other shards wait for.
    _ = plan.checkpoint_digest
    with writer.lock():
      writer.join()
      if shard.total > 1:
        # Check again: another shard may have written the manifest meanwhile.
        plan.check_fits(writer)
      rule = self._schedule.rule
      plan.add_to_manifest(
        writer,
        **({cells.RULE: rule._asdict()} if rule else {}),
        flags=dict(study.flags),
        shard=str(shard),
        cameras=list(plan.description.cameras),
        replan_steps=plan.description.replan_steps,
        absolute_actions=plan.description.absolute_actions,
        policy_batch_size=plan.actors[plan.suites[0].name].batch_size,
      )
      writer.manifest.labels = {}
      if study.labels is not None:
        file = files.user_path("labels", study.labels)
        writer.manifest.labels = goal_labels.read(file, writer.manifest.suites)
      writer.save_manifest()
      return len(writer.manifest.runs) - 1

  def _roll_out(
    self,
    actor: acting.Actor,
    parts: Sequence[plan_lib.SuitePlan],
    meter: progress.Meter,
  ) -> None:
    scenes = (scene for part in parts for scene in self._scenes(actor, part))
    with contextlib.ExitStack() as cleanup:
      cleanup.callback(actor.release)
      for artifact_writer in self._books.artifact_writers:
        cleanup.callback(artifact_writer.discard)
      rounds = rollout.run_scenes(
        actor, scenes, seed=self._plan.settings["seed"]
      )
      cleanup.enter_context(contextlib.closing(rounds))
      for finished, under_way in rounds:
        if not self._setup.get("renderer"):
          self._save_setup()
        self._store(finished)
        if finished:
          self._schedule.update()
        self._publish_if_due()
        meter.shorten(self._schedule.total)
        meter.update(len(finished), under_way)

  def _scenes(
    self, actor: acting.Actor, part: plan_lib.SuitePlan
  ) -> Iterator[rollout.SceneEpisodes]:
    # An environment is built for all the tasks that were asked for, even those
    # that are done, so that it is the same on a resume.
    for tasks, keys in self._schedule.visits(
      part.name,
      scenes=part.suite.group_by_scene(part.tasks),
      slots=lambda: (
        self._setup.get("batch_size") or self._study.batch_size or 1
      ),
    ):
      yield rollout.SceneEpisodes(
        suite=part.suite,
        open=functools.partial(self._environment, actor, part, tasks),
        episodes=functools.partial(self._episodes, actor, part.suite, keys),
        max_steps=part.max_steps,
      )

  @contextlib.contextmanager
  def _environment(
    self, actor: acting.Actor, part: plan_lib.SuitePlan, tasks: Sequence[int]
  ) -> Iterator[env.Env]:
    environment = self._plan.open_environment(
      part, tasks, slots=self._study.batch_size
    )
    with contextlib.closing(environment):
      self._open_environments.append((actor, environment))
      try:
        yield environment
      finally:
        self._read_setup()
        self._open_environments = [
          (other_actor, other)
          for other_actor, other in self._open_environments
          if other is not environment
        ]

  def _episodes(
    self,
    actor: acting.Actor,
    suite: env.Suite,
    keys: Iterable[store.Key],
    environment: env.Env,
  ) -> Iterator[rollout.Episode]:
    context = artifacts.RolloutContext(actor, suite, environment)
    for key in keys:
      episode = self._plan.episode(key)
      for artifact_writer in self._books.artifact_writers:
        episode = artifact_writer.attach(key, episode, context)
      if not self._copier.takes(key, episode):
        yield episode

  def _store(self, finished: Sequence[rollout.EpisodeResult]) -> None:
    entries = [self._entry(result) for result in finished]
    for entry, result in zip(entries, finished, strict=True):
      # Before the journal, since a stored episode is never run again for it.
      is_new = entry.key not in self._writer.entries
      if self._study.trajectories and is_new and result.actions is not None:
        trajectory = trajectories.Trajectory(result.actions, result.path)
        trajectories.write(self._writer.folder, entry.key, trajectory)
    self._books.add(entries)
    copies = self._copier.copy_ended(
      run=self._run_number, with_trajectories=self._study.trajectories
    )
    self._books.add(copies)

  def _entry(self, result: rollout.EpisodeResult) -> store.Entry:
    episode, suite, verdict = result.episode, result.suite, result.verdict
    x, y, z = result.hand.tolist()
    return store.Entry(
      knockout=episode.condition.digest,
      suite=suite.name,
      task=episode.task,
      trial=episode.trial,
      outcome=result.outcome,
      steps=result.steps,
      hand_x=x,
      hand_y=y,
      hand_z=z,
      device=result.device,
      error=result.error,
      start=suite.fingerprint(episode.task, episode.trial),
      run=self._run_number,
      reached=verdict.reached if verdict else None,
      touched=verdict.touched if verdict else None,
      failure=result.failure,
    )

  def _read_setup(self) -> None:
    for actor, environment in self._open_environments:
      self._setup["batch_size"] = environment.slots
      self._setup["policy_batch_size"] = actor.batch_size
      if actor.left_out:
        earlier = self._setup.get("left_out", {})
        self._setup["left_out"] = earlier | actor.left_out
      if renderer := dict(environment.describe()):
        self._setup["renderer"] = renderer

  def _save_setup(self) -> None:
    """Adds to the manifest what is known only once an environment is open."""
    before = dict(self._setup)
    self._read_setup()
    if self._setup != before or not self._open_environments:
      with self._writer.lock():
        self._writer.manifest.runs[self._run_number] |= self._setup
        self._writer.save_manifest()

  def _publish_if_due(self) -> None:
    results = self._books.publish_if_due()
    if results is None or self._report is None:
      return
    complete = len(results.summary)
    if complete != self._cells_reported and self._report_throttle.is_due:
      with self._writer.lock():
        started = time.monotonic()
        self._report(self._writer)
        self._report_throttle.ran_since(started)
      self._cells_reported = complete
