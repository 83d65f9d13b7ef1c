"""Rolls out in LIBERO, and labels each observation with the expert's actions.

The expert's labels come from a second copy of the simulation, so the episode
itself can be driven badly on purpose, or by a learned policy. The data then
shows how to recover (DAgger: Ross et al., 2011).
"""

from collections.abc import Callable
import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import environment as environment_lib
from vlatrace_jax.envs.libero import expert as expert_lib
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine

CAMERAS = ("main", "wrist")
REPLAN_STEPS = 5

_MOST_SLOTS = 16
_MOST_REPLANS = 36
# Added to a start that is drawn as LIBERO draws its own, in metres and radians.
_SCENE_SHIFT, _OBJECT_SHIFT, _JOINT_NOISE = 0.02, 0.008, 0.04
_ROOM_FOR_THE_HAND = 0.105  # From the target's centre to another object's.
_PLACEMENT_TRIES = 100
# An error in aim is a near miss or a miss, in metres, and lasts a few replans.
_AIM_ERRORS, _AIM_ERROR_SHARES = (0.0, 0.006, 0.02), (0.3, 0.45, 0.25)
_NEW_AIM_RATE = 0.5
_FUMBLE_RATE = 0.02  # The share of replans at which the gripper is reversed.
_TURN_NOISE = 0.02

# Takes the instruction and some slots' observations, and returns their actions.
Driver = Callable[[str, env.Observation], np.ndarray]


class Recording(NamedTuple):
  """Labelled observations, along a leading axis.

  Attributes:
    images: Both cameras, as the policy reads them.
    actions: What the expert would do from there, `[examples, horizon, 7]`.
    keypoints: The row and column in each image, from 0 to 1, of the hand, the
      grasp and the destination, `[examples, cameras, 3, 2]`.
    hand: The hand's position.
    to_go: From the hand to the grasp or, once the object is held, from the
      object to its destination.
    finger_gap: The distance between the fingers.
    is_holding: Whether the object is held.
    successes: Whether each episode succeeded, `[episodes]`.
  """

  images: np.ndarray
  actions: np.ndarray
  keypoints: np.ndarray
  hand: np.ndarray
  to_go: np.ndarray
  finger_gap: np.ndarray
  is_holding: np.ndarray
  successes: np.ndarray


def record(
  suite: suite_lib.Suite,
  task: int,
  *,
  episodes: int,
  horizon: int,
  resize: Callable[[np.ndarray], np.ndarray],
  rng: np.random.Generator,
  driver: Driver | None = None,
) -> Recording:
  """Rolls out one task from drawn starts, on MuJoCo's own engine.

  Args:
    suite: One of `expert.TASKS`.
    task: Its task.
    episodes: How many to roll out. Failed ones are kept: their labels hold.
    horizon: Actions in a label, at least `REPLAN_STEPS`.
    resize: Turns one observation's images into those to keep.
    rng: Decides the starts and the errors.
    driver: Chooses the actions that are executed. By default the expert does,
      with errors.

  Returns:
    An example for each replan.
  """
  slots = min(episodes, _MOST_SLOTS)
  examples: list[tuple] = []
  successes: list[bool] = []
  with (
    contextlib.closing(
      suite.open([task], physics="mujoco", slots=slots)
    ) as sim,
    contextlib.closing(
      suite.open([task], physics="mujoco", slots=slots)
    ) as twin,
  ):
    expert = expert_lib.Expert(
      suite.problem(task), sim.editor, suite.drawn_start(task, rng)
    )
    replans_left = np.zeros(slots, int)
    aim_errors = np.zeros((slots, 3))
    started = 0
    while len(successes) < episodes:
      for slot in np.flatnonzero(replans_left == 0)[
        : episodes - started
      ].tolist():
        sim.place(slot, task, draw_start(suite, task, sim.editor, rng))
        replans_left[slot] = _MOST_REPLANS
        started += 1
      live = np.flatnonzero(replans_left)
      states = [sim.snapshot(slot) for slot in live.tolist()]
      observation = sim.observe(live.tolist(), CAMERAS)
      labels = _look_ahead(expert, twin, task, states, horizon)
      for images, state, label in zip(
        observation.images, states, labels, strict=True
      ):
        examples.append((resize(images), label, *_annotate(expert, state)))

      actions = np.zeros((slots, REPLAN_STEPS, 7))
      if driver is None:
        aim_errors = _next_aim_errors(aim_errors, rng)
        actions[live] = _with_errors(labels, aim_errors[live], rng)
      else:
        chunks = driver(suite.tasks[task].instruction, observation)
        actions[live] = chunks[:, :REPLAN_STEPS]
      progress = sim.step(actions, np.where(replans_left, REPLAN_STEPS, 0))
      replans_left[live] -= 1
      replans_left[progress.success | progress.diverged] = 0
      successes += list(progress.success[live[replans_left[live] == 0]])
  columns = (np.array(column) for column in zip(*examples, strict=True))
  return Recording._make([*columns, np.array(successes)])


def draw_start(
  suite: suite_lib.Suite,
  task: int,
  editor: scene_editor.SceneEditor,
  rng: np.random.Generator,
) -> engine.Start:
  """Draws a start from the task file's regions, and varies it further."""
  problem = suite.problem(task)
  ((_, target, _),) = problem.goal
  for _ in range(_PLACEMENT_TRIES):
    start = suite.drawn_start(task, rng)
    shift = rng.uniform(-_SCENE_SHIFT, _SCENE_SHIFT, 2)
    fixture_pos = start.fixture_pos + np.append(shift, 0)
    editor.load(start.qpos, fixture_pos, start.fixture_quat)
    editor.data.qpos[: controller.ARM_JOINTS] += rng.normal(
      0, _JOINT_NOISE, controller.ARM_JOINTS
    )
    places = {name: editor.pose(name)[:2] for name in problem.objects}
    for place in places.values():
      place += shift + rng.uniform(-_OBJECT_SHIFT, _OBJECT_SHIFT, 2)
    is_crowded = any(
      np.linalg.norm(place - places[target]) < _ROOM_FOR_THE_HAND
      or set(editor.overlapping(name, 0)) - {"background"}
      for name, place in places.items()
      if name != target
    )
    if not is_crowded:
      qpos = editor.data.qpos.copy()
      return dataclasses.replace(
        start, qpos=qpos, seen_qpos=qpos, fixture_pos=fixture_pos
      )
  raise errors.UserError(
    f"The objects of {suite.name} task {task} have no room to be moved. Run "
    "`vlatrace doctor` to check its files."
  )


def _look_ahead(
  expert: expert_lib.Expert,
  twin: environment_lib.Environment,
  task: int,
  states: list[engine.Start],
  horizon: int,
) -> np.ndarray:
  """Returns the expert's actions from each state, `[states, horizon, 7]`."""
  for slot, state in enumerate(states):
    twin.place(slot, task, state)
  actions = np.zeros((twin.slots, horizon, 7))
  counts = (np.arange(twin.slots) < len(states)).astype(int)
  for step in range(horizon):
    if step:
      twin.step(actions[:, step - 1 : step], counts)
    for slot in range(len(states)):
      actions[slot, step] = expert.act(twin.snapshot(slot))
  return actions[: len(states)]


def _annotate(expert: expert_lib.Expert, state: engine.Start) -> tuple:
  """Returns the fields of a `Recording` from `keypoints` to `is_holding`."""
  now = expert.survey(state)
  points = np.stack([now.hand, now.grasp, now.destination])
  keypoints = [expert.project(state, points, camera) for camera in CAMERAS]
  to_go = now.destination - now.base if now.is_holding else now.grasp - now.hand
  return keypoints, now.hand, to_go, now.finger_gap, now.is_holding


def _next_aim_errors(last: np.ndarray, rng: np.random.Generator) -> np.ndarray:
  sizes = rng.choice(_AIM_ERRORS, (len(last), 1), p=_AIM_ERROR_SHARES)
  is_new = rng.random((len(last), 1)) < _NEW_AIM_RATE
  return np.where(is_new, sizes * rng.normal(size=last.shape), last)


def _with_errors(
  labels: np.ndarray, aim_errors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
  actions = labels[:, :REPLAN_STEPS].copy()
  actions[..., :3] += aim_errors[:, None] / controller.METRES_PER_UNIT
  actions[..., 3:6] += rng.normal(0, _TURN_NOISE, (len(actions), 1, 3))
  actions[rng.random(len(actions)) < _FUMBLE_RATE, :, 6] *= -1
  return actions
