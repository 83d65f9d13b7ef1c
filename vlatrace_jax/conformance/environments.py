"""Steps a suite's environments a few times, and says what they get wrong."""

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


class SceneChecks:
  """One scene's checks. They share an environment, which is slow to build."""

  def __init__(
    self,
    suite: env.Suite,
    tasks: Sequence[int],
    cameras: Sequence[str],
    actions: np.ndarray,
  ):
    """Takes the tasks of one scene, and `[SLOTS, STEPS, values]` to run."""
    self._suite, self._tasks, self._cameras = suite, tasks, tuple(cameras)
    self._physics = suite.choose_physics("auto")
    self._environment = self._open()
    self._slots = list(range(self._environment.slots))
    self._actions = np.resize(actions, (len(self._slots), *actions.shape[1:]))

  def checks(self) -> list[Check]:
    """Returns checks that can each fail on their own."""
    return [
      self._members,
      self._starts,
      self._rows,
      self._counts,
      self._repeats,
      self._neighbours,
      self._stops,
      self._masks,
    ]

  def close(self) -> None:
    """Frees the environment."""
    self._environment.close()

  def _open(self) -> Any:
    environment = self._suite.open(
      self._tasks, physics=self._physics, slots=SLOTS
    )
    return (
      environment
      if isinstance(environment, suites.UserEnvironment)
      else suites.UserEnvironment(environment)
    )

  def _reset(self, *trials: int, environment: Any = None) -> None:
    """Starts the first task in each slot, with the trials in turn."""
    task = self._tasks[0]
    for slot in self._slots:
      trial = trials[slot % len(trials)] % self._suite.trials(task)
      self._reset_one(slot, task, trial, environment)

  def _reset_one(
    self, slot: int, task: int, trial: int, environment: Any = None
  ) -> None:
    fix = f"Let it start trial {trial} of task {task} in slot {slot}."
    with problems.blamed_on("world.reset", fix):
      (environment or self._environment).reset(slot, task, trial)

  def _snapshot(self, environment: Any = None) -> list[bytes]:
    """Returns all that each slot shows."""
    seen = (environment or self._environment).observe(
      self._slots, self._cameras
    )
    return [
      np.asarray(images).tobytes() + np.asarray(state).tobytes()
      for images, state in zip(seen.images, seen.state, strict=True)
    ]

  def _step(self, counts: Any, actions: Any = None) -> env.Progress:
    actions = self._actions if actions is None else actions
    counts = np.resize(np.asarray(counts, np.int32), len(self._slots))
    progress = self._environment.step(actions.copy(), counts)
    return env.Progress(*map(np.array, progress))

  def _members(self) -> Iterator[Problem]:
    environment = self._environment
    if not problems.is_count(environment.steps_per_second):
      fault = f"It is {environment.steps_per_second!r}."
      yield Problem("world.steps_per_second", fault, "Use a whole number.")
    names = environment.instances
    if isinstance(names, str) or not all(
      isinstance(name, str) for name in names
    ):
      yield Problem("world.instances", f"It is {names!r}.", "Use some names.")
    with problems.blamed_on("world.describe", "Return a dict for JSON."):
      json.dumps(dict(environment.describe()))

  def _starts(self) -> Iterator[Problem]:
    self._reset(0)
    first = self._snapshot()
    if first != self._snapshot():
      yield Problem(
        "world.observe",
        "Two calls with no step between them show different things.",
        "Let it change nothing, and draw any noise in `reset` and `step`.",
      )
      return
    self._step(STEPS)
    self._reset(0)
    with contextlib.closing(self._open()) as other:
      self._reset(0, environment=other)
      snapshots = {*first, *self._snapshot(), *self._snapshot(other)}
    if len(snapshots) > 1:
      yield Problem(
        "world.reset",
        "The same task and trial start differently in another slot, in "
        "another environment, or after an episode.",
        "Reset all of the slot, from a generator seeded by (task, trial).",
      )
      return
    self._reset(*self._slots)
    varied = min(len(self._slots), self._suite.trials(self._tasks[0])) > 1
    if varied and len(set(self._snapshot())) == 1:
      yield Problem(
        "world.reset",
        "Trials look alike, so that a rate's interval would be too narrow.",
        "Let the trial decide the start, or have `suite.trials` return 1.",
      )

  def _rows(self) -> Iterator[Problem]:
    self._reset(*self._slots)
    environment, last = self._environment, self._slots[-1]
    whole = environment.observe(self._slots, self._cameras)
    whole = env.Observation(np.array(whole.images), np.array(whole.state))
    for slots in ([last], self._slots[::-1]):
      seen = environment.observe(slots, self._cameras)
      blind = environment.observe(slots, ())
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
    turned = environment.observe(self._slots, self._cameras[::-1]).images
    if not np.array_equal(turned, whole.images[:, ::-1]):
      fix = "Return an image for each of `cameras`, in their order."
      yield Problem("world.observe", "It ignores the cameras' order.", fix)
    if not np.isfinite(whole.state).all():
      fix = "Return finite numbers."
      yield Problem("world.observe", "Its state is NaN or infinite.", fix)

  def _counts(self) -> Iterator[Problem]:
    fix = "Execute only the first `counts[slot]` actions, one after another."
    self._reset(0)
    before = self._snapshot()
    # A sweep gives a count of 0 to a slot whose actions are not finite.
    unused = self._actions.copy()
    unused[0] = np.nan
    idle = self._step([0, STEPS, 0], unused)
    if self._snapshot()[0] != before[0] or idle.diverged[0]:
      yield Problem("world.step", "A slot whose count is 0 moves.", fix)
      return
    snapshots = []
    for rest in (1, -1):
      self._reset(0)
      actions = self._actions.copy()
      actions[:, 1:] *= rest
      self._step(1, actions)
      snapshots.append(self._snapshot())
    if snapshots[0] != snapshots[1] and self._is_repeatable():
      yield Problem("world.step", "Actions beyond the count move a slot.", fix)

  def _roll_out(self, stride: int = STEPS) -> list[bytes]:
    self._reset(*self._slots)
    live = np.ones(len(self._slots), bool)
    for first in range(0, STEPS, stride):
      actions = self._actions[:, first : first + stride]
      progress = self._step(live * stride, actions)
      live &= ~(progress.success | progress.diverged)
    return self._snapshot()

  def _is_repeatable(self) -> bool:
    return self._roll_out() == self._roll_out()

  def _repeats(self) -> Iterator[Problem]:
    if not self._is_repeatable():
      yield Problem(
        "world.step",
        "The same start and actions end differently the second time.",
        "Seed each slot's randomness in `reset`, by (task, trial) alone.",
      )
    elif self._roll_out() != self._roll_out(1):
      yield Problem(
        "world.step",
        "Actions given one at a time end otherwise than in one call.",
        "Execute them in order, and test the goal after each.",
      )

  def _neighbours(self) -> Iterator[Problem]:
    if len(self._slots) < 2 or not self._is_repeatable():
      return
    fix = "Keep each slot's state, task and random generator apart."
    usual, last = self._roll_out()[0], self._slots[-1]
    self._reset(*self._slots)
    others = self._actions.copy()
    others[1:] *= -1
    self._step([STEPS, 1, 0], others)
    moved = self._snapshot()[0]
    if moved != usual:
      fault = "A slot's course depends on what the other slots do."
      yield Problem("world.step", fault, fix)
    self._reset_one(last, self._tasks[-1], 0)
    if self._snapshot()[0] != moved:
      yield Problem("world.reset", "It changes another slot.", fix)
    self._reset(0)
    self._step(STEPS, self._actions[[0] * len(self._slots)])
    if moved == usual and self._snapshot()[last] != usual:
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
    environment = self._environment
    probed = isinstance(self._suite, env.ProbedSuite)
    if not probed and len(environment.instances) < 2:
      return
    self._reset(*self._slots)
    plain = np.array(environment.observe(self._slots, self._cameras).images)
    seen = environment.observe(self._slots, self._cameras, masks=True)
    if not np.array_equal(plain, seen.images):
      fault = "Its images change when masks are asked for."
      yield Problem("world.observe", fault, "Draw the same images.")
    if better := _better_orientation(
      np.asarray(seen.images), np.asarray(seen.masks)
    ):
      yield Problem(
        "world.observe",
        f"Its masks would fit its images better if they were {better}.",
        "Turn both alike, so that they line up pixel for pixel.",
      )
    if probed:
      yield from self._targets(np.asarray(seen.masks))

  def _targets(self, masks: np.ndarray) -> Iterator[Problem]:
    names = list(self._environment.instances)
    for task in self._tasks:
      with problems.blamed_on("suite.brief", "Name targets of `scenery`."):
        targets = env.targets(self._suite, task)
      if unknown := [target for target in targets if target not in names]:
        yield Problem(
          "world.instances",
          f"It lacks {unknown[0]}, a target of task {task}, so that masking "
          "it would hide nothing.",
          "Use the names of `scenery(task).things`.",
        )
        return
    first = env.targets(self._suite, self._tasks[0])
    if not np.isin(masks, [names.index(target) for target in first]).any():
      yield Problem(
        "world.observe",
        f"No pixel of its masks is of {' or '.join(first)}, a task's target.",
        "Give each pixel the index of its instance in `world.instances`.",
      )


def suite_faults(suite: Any) -> Iterator[Problem]:
  """Yields what is wrong with a suite's answers, with no environment open."""
  inner = suite.inner if isinstance(suite, suites.UserSuite) else suite
  needed = ("brief", "scenery", "check")
  if any(proxy.has(inner, member) for member in needed):
    members = {
      member: f"`{member}`, as in `env.ProbedSuite`" for member in needed
    }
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


def _better_orientation(images: np.ndarray, masks: np.ndarray) -> str | None:
  """Returns a flip under which masks' outlines follow images far better."""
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
      edges[np.diff(of, axis=axis) != 0].sum()
      for axis, edges in contrasts.items()
    )

  best = max(turns, key=lambda name: contrast(turns[name]))
  return best if contrast(turns[best]) > 1.5 * contrast(masks) else None
