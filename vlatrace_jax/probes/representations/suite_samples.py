"""A suite's samples: frames from anywhere in rollouts, or its first frames.

The paper draws frames from anywhere in LIBERO's demonstrations. Without those,
one checkpoint's rollouts come closest. In first frames the arm is always at
home, so the image varies almost only with the task, as the text does.
"""

from collections.abc import Callable, Sequence
import contextlib
import dataclasses
import functools
import logging
import math
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import building
from vlatrace_jax.plugins import policies
from vlatrace_jax.probes.representations import folder as folder_lib
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import artifacts
from vlatrace_jax.system import files

ROLLOUTS, FIRST = KINDS = ("rollouts", "first")

_FRAMES = "frames"
_FRAMES_PER_EPISODE = 5
_MOST_SLOTS = 16

_log = logging.getLogger(__name__)


class _CannotActError(errors.UserError):
  """There is no policy to roll out."""


@dataclasses.dataclass
class Sampler:
  """Takes the samples of a study's suites.

  Attributes:
    folder: The study's. Frames of rollouts are kept in it, so that every later
      checkpoint is shown the same ones.
    choice: How many samples, and which.
    kind: One of `KINDS`, or None to choose for each suite.
    open_policy: Returns the policy to roll out.
    max_steps: When a rollout ends, if not at the suite's limit.
    notes: What a reader must know of the samples taken so far.
  """

  folder: pathlib.Path
  choice: samples.Choice
  kind: str | None
  open_policy: Callable[[], Any]
  max_steps: int | None = None
  notes: list[str] = dataclasses.field(default_factory=list)

  def take(
    self, name: str, suites: Sequence[env.Suite], usual: str
  ) -> list[samples.Sample]:
    """Returns the set `name`, of the `usual` kind unless another is decided."""
    kind, reason = self._kind_of(name, usual)
    if kind == ROLLOUTS:
      try:
        return self._from_rollouts(name, suites)
      except _CannotActError as error:
        if self.kind or self._has_frames(name):
          raise
        reason = f"{error} "
    self.notes.append(
      f"{name}: the samples are first frames, with the arm at home. They vary "
      f"mostly by task, which can inflate vision–text CKA. {reason}With "
      f"{errors.option('frames')}={ROLLOUTS} they come from whole episodes."
    )
    return samples.rendered(suites, self.choice)

  def rollouts_to_run(
    self, name: str, suites: Sequence[env.Suite], usual: str
  ) -> list[int]:
    """Returns the step limit of each episode that `take` would begin with."""
    if self._kind_of(name, usual)[0] != ROLLOUTS:
      return []
    recordings, per_task = self._recordings(name, suites)
    return [
      self.max_steps or frames.suite.max_steps
      for frames in recordings
      for _ in frames.trials_to_run(per_task)
    ]

  def _has_frames(self, name: str) -> bool:
    return (self.folder / _FRAMES / name).is_dir()

  def _kind_of(self, name: str, usual: str) -> tuple[str, str]:
    """Returns a set's kind, and why if the folder has decided on `FIRST`."""
    if self.kind is not None:
      return self.kind, ""
    if self._has_frames(name):
      return ROLLOUTS, ""
    if usual == ROLLOUTS and (self.folder / folder_lib.BANKS / name).is_dir():
      return FIRST, "This folder began with them. "
    return usual, ""

  def _recordings(
    self, name: str, suites: Sequence[env.Suite]
  ) -> tuple[list["_TaskFrames"], int]:
    """Returns the chosen tasks' stored frames, and how many each must give."""
    tasks = {
      f"{suite.name}/{task}": (suite, task)
      for suite in suites
      for task in range(len(suite.tasks))
    }
    groups, per_task = self.choice.across(list(tasks))
    home = self.folder / _FRAMES / name / f"seed{self.choice.seed}"
    return [_TaskFrames(home, *tasks[group]) for group in groups], per_task

  def _from_rollouts(
    self, name: str, suites: Sequence[env.Suite]
  ) -> list[samples.Sample]:
    recordings, per_task = self._recordings(name, suites)
    for suite in suites:
      own = [frames for frames in recordings if frames.suite is suite]
      if any(frames.trials_to_run(per_task) for frames in own):
        self._roll_out(suite, own, per_task)
    checkpoints = {
      checkpoint for frames in recordings for checkpoint in frames.checkpoints()
    }
    limit = f", cut at {self.max_steps} steps" if self.max_steps else ""
    self.notes.append(
      f"{name}: the samples are frames from rollouts of "
      f"{', '.join(sorted(checkpoints))}{limit}. The paper's are from "
      "demonstrations."
    )
    return [
      sample
      for frames in recordings
      for sample in frames.samples(self.choice)[:per_task]
    ]

  def _roll_out(
    self, suite: env.Suite, recordings: Sequence["_TaskFrames"], per_task: int
  ) -> None:
    try:
      policy = policies.complete(self.open_policy())
      policy = policy_lib.for_suite(policy, suite.name)
      actor = acting.Actor(policy)
      if policy.description.absolute_actions:
        if not isinstance(suite, env.AbsoluteSuite):
          raise errors.UserError(f"{suite.name} takes no absolute poses.")
        suite = suite.with_absolute_actions()
      by_task = {frames.task: frames for frames in recordings}
      suite.check_ready(sorted(by_task), policy.description.cameras)
      if "main" not in policy.description.cameras:
        raise errors.UserError("It does not read the main camera.")
    except errors.UserError as error:
      raise _CannotActError(
        f"The last checkpoint cannot be rolled out: {error}"
      ) from None
    with files.locked("output_dir", self.folder), contextlib.ExitStack() as end:
      end.callback(policy.release)
      end.callback(actor.release)
      for tasks in suite.group_by_scene(sorted(by_task)):
        # Short episodes give fewer frames, and then further trials are run.
        while starts := [
          (by_task[task], trial)
          for task in tasks
          for trial in by_task[task].trials_to_run(per_task)
        ]:
          _record(
            actor,
            suite,
            starts,
            seed=self.choice.seed,
            max_steps=self.max_steps or suite.max_steps,
          )


class _TaskFrames:
  """The stored frames of one task: a file for each of its first trials."""

  def __init__(self, home: pathlib.Path, suite: env.Suite, task: int):
    self.suite, self.task, self._home = suite, task, home

  def file(self, trial: int) -> pathlib.Path:
    return self._home / f"{self.suite.name}_task{self.task}_trial{trial}.npz"

  def trials_to_run(self, wanted: int) -> list[int]:
    """Returns the trials that should bring it to some number of frames."""
    episodes, trials = self._episodes(), self.suite.trials(self.task)
    missing = wanted - sum(len(episode["steps"]) for episode in episodes)
    if missing > (trials - len(episodes)) * _FRAMES_PER_EPISODE:
      raise errors.UserError(
        f"The {trials} starts of {self.suite.name} task {self.task} do not "
        f"give {wanted} frames. Lower {errors.option('sample_count')}."
      )
    last = len(episodes) + math.ceil(missing / _FRAMES_PER_EPISODE)
    upcoming = range(len(episodes), last)
    return [trial for trial in upcoming if not self.file(trial).exists()]

  def checkpoints(self) -> set[str]:
    return {str(episode["checkpoint"]) for episode in self._episodes()}

  def samples(self, choice: samples.Choice) -> list[samples.Sample]:
    group = f"{self.suite.name}/{self.task}"
    instruction = self.suite.tasks[self.task].instruction
    return [
      samples.Sample(
        id=f"{group}/{trial}/step{step}",
        prompt=choice.prompt(samples.OF_INSTRUCTION, instruction),
        group=group,
        image_digest=samples.digest(image.tobytes()),
        image=functools.partial(np.asarray, image),
      )
      for trial, episode in enumerate(self._episodes())
      for step, image in zip(episode["steps"], episode["images"], strict=True)
    ]

  def _episodes(self) -> list[dict[str, np.ndarray]]:
    episodes: list[dict[str, np.ndarray]] = []
    while (file := self.file(len(episodes))).exists():
      episodes.append(artifacts.read_arrays(file))
    return episodes


def _record(
  actor: acting.Actor,
  suite: env.Suite,
  starts: Sequence[tuple[_TaskFrames, int]],
  *,
  seed: int,
  max_steps: int,
) -> None:
  """Rolls out baseline episodes of one scene, and stores frames of each."""
  checkpoint = actor.description.origins["checkpoint"]
  _log.info("%s: %d rollouts of %s.", suite.name, len(starts), checkpoint)
  baseline = building.parse("baseline", actor.description.stack)
  draws, episodes = {}, []
  for frames, trial in starts:
    draw = _Draw(frames.file(trial), seed=[seed, frames.task, trial])
    draws[frames.task, trial] = draw
    episodes.append(
      rollout.Episode(baseline, frames.task, trial, observers=(draw.offer,))
    )
  tasks = sorted({frames.task for frames, _ in starts})
  slots = min(len(episodes), _MOST_SLOTS)
  environment = suite.open(tasks, physics="mujoco", slots=slots)
  with contextlib.closing(environment):
    for finished, _ in rollout.run(
      actor, suite, environment, episodes, seed=seed, max_steps=max_steps
    ):
      for result in finished:
        task, trial = result.episode.task, result.episode.trial
        if result.error:
          raise errors.UserError(
            f"A rollout of {checkpoint} on {suite.name} task {task} failed "
            f"({result.error}). Pass {errors.option('frames')}={FIRST}, or "
            "demonstrations as the samples."
          )
        draws[task, trial].save(checkpoint)


class _Draw:
  """Draws a few frames uniformly from an episode of unknown length."""

  def __init__(self, file: pathlib.Path, seed: Sequence[int]):
    self._file, self._rng = file, np.random.default_rng(seed)
    self._kept: list[tuple[float, int, np.ndarray]] = []

  def offer(self, step: int, query: querying.Query) -> None:
    """Gives a frame a random rank, and keeps those that rank lowest."""
    image = np.array(query.shown.images["main"])
    self._kept.append((self._rng.random(), step, image))
    self._kept = sorted(self._kept)[:_FRAMES_PER_EPISODE]

  def save(self, checkpoint: str) -> None:
    _, steps, images = zip(*self._kept, strict=True)
    arrays = {"steps": steps, "images": images, "checkpoint": checkpoint}
    files.write_arrays(self._file, arrays, compressed=True)
