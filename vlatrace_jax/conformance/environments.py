"""Plays a few steps in a suite's worlds, and says what they get wrong."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import json
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax.plugins import problems
from vlatrace_jax.plugins import proxy
from vlatrace_jax.plugins import suites

Problem = problems.Problem
Check = Callable[[], Iterator[Problem]]

SLOTS, STEPS = 3, 4
_MOST_TASKS = 10


class Trial:
  """One scene of a suite. Its checks share a world, which is slow to build."""

  def __init__(
    self,
    suite: env.Suite,
    tasks: Sequence[int],
    cameras: Sequence[str],
    actions: np.ndarray,
  ):
    """Takes the tasks of one scene, and `[SLOTS, STEPS, values]` to play."""
    self._suite, self._tasks, self._cameras = suite, tasks, tuple(cameras)
    self._physics = suite.choose_physics("auto")
    self._world = self._open()
    self._slots = list(range(self._world.slots))
    self._actions = np.resize(actions, (len(self._slots), *actions.shape[1:]))

  def checks(self) -> list[Check]:
    """Returns checks that can each fail on their own."""
    return [
      *(self._members, self._starts, self._rows, self._counts),
      *(self._repeats, self._neighbours, self._stops, self._masks),
    ]

  def close(self) -> None:
    """Frees the world."""
    self._world.close()

  def _open(self) -> Any:
    world = self._suite.open(self._tasks, physics=self._physics, slots=SLOTS)
    return world if isinstance(world, suites.World) else suites.World(world)

  def _reset(self, *trials: int, world: Any = None) -> None:
    """Starts the first task in each slot, with the trials in turn."""
    task = self._tasks[0]
    for slot in self._slots:
      trial = trials[slot % len(trials)] % self._suite.trials(task)
      self._reset_one(slot, task, trial, world)

  def _reset_one(
    self, slot: int, task: int, trial: int, world: Any = None
  ) -> None:
    fix = f"Let it start trial {trial} of task {task} in slot {slot}."
    with problems.blamed_on("world.reset", fix):
      (world or self._world).reset(slot, task, trial)

  def _look(self, world: Any = None) -> list[bytes]:
    """Returns all that each slot shows."""
    seen = (world or self._world).observe(self._slots, self._cameras)
    return [
      np.asarray(images).tobytes() + np.asarray(state).tobytes()
      for images, state in zip(seen.images, seen.state, strict=True)
    ]

  def _step(self, counts: Any, actions: Any = None) -> env.Progress:
    actions = self._actions if actions is None else actions
    counts = np.resize(np.asarray(counts, np.int32), len(self._slots))
    progress = self._world.step(actions.copy(), counts)
    return env.Progress(*map(np.array, progress))

  def _members(self) -> Iterator[Problem]:
    world = self._world
    if not problems.is_count(world.steps_per_second):
      fault = f"It is {world.steps_per_second!r}."
      yield Problem("world.steps_per_second", fault, "Use a whole number.")
    names = world.instances
    if isinstance(names, str) or not all(isinstance(it, str) for it in names):
      yield Problem("world.instances", f"It is {names!r}.", "Use some names.")
    with problems.blamed_on("world.describe", "Return a dict for JSON."):
      json.dumps(dict(world.describe()))

  def _starts(self) -> Iterator[Problem]:
    self._reset(0)
    first = self._look()
    if first != self._look():
      yield Problem(
        "world.observe",
        "Two calls with no step between them show different things.",
        "Let it change nothing, and draw any noise in `reset` and `step`.",
      )
      return
    self._step(STEPS)
    self._reset(0)
    with contextlib.closing(self._open()) as other:
      self._reset(0, world=other)
      looks = {*first, *self._look(), *self._look(other)}
    if len(looks) > 1:
      yield Problem(
        "world.reset",
        "The same task and trial start differently in another slot, in "
        "another world, or after an episode.",
        "Reset all of the slot, from a generator seeded by (task, trial).",
      )
      return
    self._reset(*self._slots)
    varied = min(len(self._slots), self._suite.trials(self._tasks[0])) > 1
    if varied and len(set(self._look())) == 1:
      yield Problem(
        "world.reset",
        "Trials look alike, so that a rate's interval would be too narrow.",
        "Let the trial decide the start, or have `suite.trials` return 1.",
      )

  def _rows(self) -> Iterator[Problem]:
    self._reset(*self._slots)
    world, last = self._world, self._slots[-1]
    whole = world.observe(self._slots, self._cameras)
    whole = env.Observation(np.array(whole.images), np.array(whole.state))
    for slots in ([last], self._slots[::-1]):
      seen = world.observe(slots, self._cameras)
      blind = world.observe(slots, ())
      if not (
        np.array_equal(seen.images, whole.images[slots])
        and np.array_equal(seen.state, whole.state[slots])
        and np.array_equal(blind.state, whole.state[slots])
      ):
        yield Problem(
          "world.observe",
          f"Asked for the slots {slots}, it shows others than those.",
          "Return a row for each of `slots`, in their order.",
        )
        return
    turned = world.observe(self._slots, self._cameras[::-1]).images
    if not np.array_equal(turned, whole.images[:, ::-1]):
      fix = "Return a picture for each of `cameras`, in their order."
      yield Problem("world.observe", "It ignores the cameras' order.", fix)
    if not np.isfinite(whole.state).all():
      fix = "Return finite numbers."
      yield Problem("world.observe", "Its state is NaN or infinite.", fix)

  def _counts(self) -> Iterator[Problem]:
    fix = "Execute only the first `counts[slot]` actions, one after another."
    self._reset(0)
    before = self._look()
    # A sweep gives a count of 0 to a slot whose actions are not finite.
    unused = self._actions.copy()
    unused[0] = np.nan
    idle = self._step([0, STEPS, 0], unused)
    if self._look()[0] != before[0] or idle.diverged[0]:
      yield Problem("world.step", "A slot whose count is 0 moves.", fix)
      return
    looks = []
    for rest in (1, -1):
      self._reset(0)
      actions = self._actions.copy()
      actions[:, 1:] *= rest
      self._step(1, actions)
      looks.append(self._look())
    if looks[0] != looks[1] and self._is_repeatable():
      yield Problem("world.step", "Actions beyond the count move a slot.", fix)

  def _play(self, stride: int = STEPS) -> list[bytes]:
    self._reset(*self._slots)
    live = np.ones(len(self._slots), bool)
    for first in range(0, STEPS, stride):
      actions = self._actions[:, first : first + stride]
      progress = self._step(live * stride, actions)
      live &= ~(progress.success | progress.diverged)
    return self._look()

  def _is_repeatable(self) -> bool:
    return self._play() == self._play()

  def _repeats(self) -> Iterator[Problem]:
    if not self._is_repeatable():
      yield Problem(
        "world.step",
        "The same start and actions end differently the second time.",
        "Seed each slot's randomness in `reset`, by (task, trial) alone.",
      )
    elif self._play() != self._play(1):
      yield Problem(
        "world.step",
        "Actions given one at a time end otherwise than in one call.",
        "Execute them in order, and test the goal after each.",
      )

  def _neighbours(self) -> Iterator[Problem]:
    if len(self._slots) < 2 or not self._is_repeatable():
      return
    fix = "Keep each slot's state, task and random generator apart."
    usual, last = self._play()[0], self._slots[-1]
    self._reset(*self._slots)
    others = self._actions.copy()
    others[1:] *= -1
    self._step([STEPS, 1, 0], others)
    moved = self._look()[0]
    if moved != usual:
      fault = "A slot's course depends on what the other slots do."
      yield Problem("world.step", fault, fix)
    self._reset_one(last, self._tasks[-1], 0)
    if self._look()[0] != moved:
      yield Problem("world.reset", "It changes another slot.", fix)
    self._reset(0)
    self._step(STEPS, self._actions[[0] * len(self._slots)])
    if moved == usual and self._look()[last] != usual:
      fault = "The same start and actions end differently in another slot."
      yield Problem("world.step", fault, fix)

  def _stops(self) -> Iterator[Problem]:
    for task in self._tasks[:_MOST_TASKS]:
      for slot in self._slots:
        self._reset_one(slot, task, slot % self._suite.trials(task))
      progress = self._step(1, 0 * self._actions)
      for ended, what in [
        (progress.success, "succeeds"),
        (progress.diverged, "diverges"),
      ]:
        if ended.all():
          yield Problem(
            "world.step",
            f"Task {task} {what} at once, on an action of zeros.",
            "Start from a sound state in which the goal does not hold.",
          )
          return

  def _masks(self) -> Iterator[Problem]:
    world = self._world
    probed = isinstance(self._suite, env.ProbedSuite)
    if not probed and len(world.instances) < 2:
      return
    self._reset(*self._slots)
    plain = np.array(world.observe(self._slots, self._cameras).images)
    seen = world.observe(self._slots, self._cameras, masks=True)
    if not np.array_equal(plain, seen.images):
      fault = "Its pictures change when masks are asked for."
      yield Problem("world.observe", fault, "Draw the same pictures.")
    if better := _better_turn(np.asarray(seen.images), np.asarray(seen.masks)):
      yield Problem(
        "world.observe",
        f"Its masks would fit its pictures better if they were {better}.",
        "Turn both alike, so that they line up pixel for pixel.",
      )
    if probed:
      yield from self._targets(np.asarray(seen.masks))

  def _targets(self, masks: np.ndarray) -> Iterator[Problem]:
    names = list(self._world.instances)
    for task in self._tasks:
      with problems.blamed_on("suite.brief", "Name targets of `scenery`."):
        targets = env.targets(self._suite, task)
      if unknown := [it for it in targets if it not in names]:
        yield Problem(
          "world.instances",
          f"It lacks {unknown[0]}, a target of task {task}, so that masking "
          "it would hide nothing.",
          "Use the names of `scenery(task).things`.",
        )
        return
    first = env.targets(self._suite, self._tasks[0])
    if not np.isin(masks, [names.index(it) for it in first]).any():
      yield Problem(
        "world.observe",
        f"No pixel of its masks is of {' or '.join(first)}, a task's target.",
        "Give each pixel the index of its instance in `world.instances`.",
      )


def suite_faults(suite: Any) -> Iterator[Problem]:
  """Yields what is wrong with a suite's answers, without opening a world."""
  inner = suite.inner if isinstance(suite, suites.UserSuite) else suite
  probes = ("brief", "scenery", "check")
  if any(proxy.has(inner, it) for it in probes):
    members = {it: f"`{it}`, as in `env.ProbedSuite`" for it in probes}
    yield from problems.missing("suite", inner, members)
  task = env.choose_tasks(suite, None)[0]
  if not problems.is_count(trials := suite.trials(task)):
    fix = "Return a whole number of 1 or more."
    yield Problem("suite.trials", f"It returns {trials!r}.", fix)
  once, again = (suite.fingerprint(task, 0) for _ in range(2))
  if not isinstance(once, str) or once != again:
    fault = f"It returns {once!r}, then {again!r}, so that no run can resume."
    yield Problem("suite.fingerprint", fault, "Return one text for a start.")
  caveats = suite.caveats(task)
  if isinstance(caveats, str) or not isinstance(caveats, Sequence):
    fault = f"It returns {caveats!r}."
    yield Problem("suite.caveats", fault, "Return a list of texts.")


def _better_turn(images: np.ndarray, masks: np.ndarray) -> str | None:
  """Returns a flip under which masks' outlines follow pictures far better."""
  turns = {
    "flipped upside down": masks[:, :, ::-1],
    "mirrored": masks[:, :, :, ::-1],
    "given a half turn": masks[:, :, ::-1, ::-1],
  }
  if masks.shape[2] == masks.shape[3]:
    turns["transposed"] = masks.swapaxes(2, 3)
  if masks.shape[1] > 1:
    turns["in the cameras' other order"] = masks[:, ::-1]
  contrasts = {
    axis: np.abs(np.diff(images.astype(int), axis=axis)).sum(axis=-1)
    for axis in (2, 3)
  }

  def contrast(of: np.ndarray) -> float:
    return sum(
      it[np.diff(of, axis=axis) != 0].sum() for axis, it in contrasts.items()
    )

  best = max(turns, key=lambda name: contrast(turns[name]))
  return best if contrast(turns[best]) > 1.5 * contrast(masks) else None
