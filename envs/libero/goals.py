"""LIBERO's goal predicates, over a batch of any engine's results.

Where the original's geometry is odd, it is kept: published success rates were
measured with it.
"""

from collections.abc import Callable, Iterable, Sequence
import functools

import mujoco
import numpy as np

from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.physics import engine

Test = Callable[[engine.StepResult], np.ndarray]

STOVE_ON_FROM = 0.5

_CABINET = {"open": lambda qpos: qpos < -0.14, "close": lambda qpos: qpos > 0}
_STOVE = {
  "turnon": lambda qpos: qpos >= STOVE_ON_FROM,
  "turnoff": lambda qpos: qpos < 0,
}
_JOINT_TESTS: dict[str, dict[str, Callable[[np.ndarray], np.ndarray]]] = {
  "wooden_cabinet": _CABINET,
  "white_cabinet": _CABINET,
  "yellow_cabinet": _CABINET,  # LIBERO-PRO's.
  "microwave": {
    "open": lambda qpos: qpos < -1.3,
    "close": lambda qpos: qpos > -0.005,
  },
  "short_cabinet": {
    "open": lambda qpos: qpos > 0.10,
    "close": lambda qpos: qpos < 0,
  },
  "short_fridge": {
    "open": lambda qpos: qpos > 2.0,
    "close": lambda qpos: qpos < 0,
  },
  **dict.fromkeys(scene.STOVES, _STOVE),
}
_SURFACE_REGION_HALF_HEIGHT = 0.007
_UP_FROM = 1.0  # Metres above the floor, in every room.


def touches(problems: Iterable[bddl.Problem]) -> list[tuple[str, str]]:
  """Returns the pairs of instances whose contact some goal asks about."""
  pairs = set()
  for problem in problems:
    instances = _categories(problem)
    for verb, *names in problem.goal:
      if verb == "on" and len(names) == 2:
        pair = (names[0], problem.owner(names[1]))
        if set(pair) <= instances.keys():
          pairs.add(pair)
  return sorted(pairs)


class Goal:
  """One task's goal, bound to the model of its scene."""

  def __init__(
    self,
    problem: bddl.Problem,
    model: mujoco.MjModel,
    sensed_touches: Sequence[tuple[str, str]],
  ):
    self._problem = problem
    self._model = model
    self._touches = sensed_touches
    self._tests = []
    for predicate in problem.goal:
      try:
        self._tests.append(self._bind(predicate))
      except (KeyError, ValueError):
        raise problem.error(
          predicate,
          f"the goal ({' '.join(predicate)}) cannot be tested in this scene. "
          "Goals are On and In between its objects and regions; Open, Close, "
          "Turnon and Turnoff of its fixtures; and Up, True and False",
        ) from None

  def holds(self, result: engine.StepResult) -> np.ndarray:
    """Returns whether every predicate holds, `[slots]`."""
    return np.asarray(self.subgoals(result).all(axis=1))

  def subgoals(self, result: engine.StepResult) -> np.ndarray:
    """Returns whether each predicate holds, `[slots, predicates]`."""
    return np.stack([test(result) for test in self._tests], axis=1)

  def _bind(self, predicate: bddl.Predicate) -> Test:
    match predicate:
      case ("on", thing, place) if place in self._problem.regions:
        return self._on_region(thing, place)
      case ("on", thing, support):
        return self._on_object(thing, support)
      case ("in", thing, place):
        return self._inside(thing, place)
      case ("up", name):
        return self._up(name)
      # The original's PrintJointState is for debugging, and always holds.
      case ("true" | "false" as verb, _, *_) | ("printjointstate" as verb, _):
        return lambda result: np.full(len(result.qpos), verb != "false")
      case (verb, name):
        return self._joint_state(verb, name)
    raise KeyError(predicate)

  def _body(self, instance: str) -> int:
    return self._model.body(scene.root_body(instance)).id

  def _up(self, name: str) -> Test:
    if name in self._problem.regions:
      locate, _ = self._region(name)
      return lambda result: np.broadcast_to(
        locate(result)[0][..., 2] >= _UP_FROM, len(result.qpos)
      )
    body = self._body(name)
    return lambda result: result.body_pos[:, body, 2] >= _UP_FROM

  def _on_object(self, thing: str, support: str) -> Test:
    upper, lower = self._body(thing), self._body(support)
    sensor = self._touches.index((thing, support))

    def test(result: engine.StepResult) -> np.ndarray:
      offset = result.body_pos[:, upper] - result.body_pos[:, lower]
      centred = np.linalg.norm(offset[:, :2], axis=-1) < 0.03
      return centred & (offset[:, 2] >= 0) & (result.sensors[:, sensor] > 0)

    return test

  def _on_region(self, thing: str, place: str) -> Test:
    body = self._body(thing)
    locate, size = self._region(place)
    pair = (thing, self._problem.owner(place))
    sensor = self._touches.index(pair) if pair in self._touches else None

    def test(result: engine.StepResult) -> np.ndarray:
      centre, rotation = locate(result)
      # The original multiplies by the rotation, not by its inverse.
      offset = (rotation @ (result.body_pos[:, body] - centre)[..., None])[
        ..., 0
      ]
      height = offset[:, 2] - size[2]
      above = (np.abs(offset[:, :2]) < size[:2]).all(axis=-1)
      above &= (height > -0.005) & (height < 0.10)
      if sensor is None:
        return above
      return above & (result.sensors[:, sensor] > 0)

    return test

  def _inside(self, thing: str, place: str) -> Test:
    body = self._body(thing)
    locate, size = self._region(place)

    def test(result: engine.StepResult) -> np.ndarray:
      centre, rotation = locate(result)
      reach = np.abs(rotation @ size)
      offset = result.body_pos[:, body] - centre
      lowest = -reach - np.array([0, 0, 0.01])
      return ((offset > lowest) & (offset < reach)).all(axis=-1)

    return test

  def _region(
    self, place: str
  ) -> tuple[
    Callable[[engine.StepResult], tuple[np.ndarray, np.ndarray]], np.ndarray
  ]:
    """Returns a reader of a region's centre and rotation, and its half size."""
    region = self._problem.regions[place]
    if region.owner in _categories(self._problem):
      site = self._model.site(place)
      return functools.partial(_site_pose, site.id), site.size.copy()
    if not region.rectangles:
      raise KeyError(place)
    arena = mjcf.Layout.of(self._problem).arena
    low, high = np.reshape(region.rectangles[0], (2, 2))
    height = arena.goal_height or arena.region_height
    centre = np.append((low + high) / 2 + arena.origin, height)
    size = np.append((high - low) / 2, _SURFACE_REGION_HALF_HEIGHT)
    return lambda _: (centre, np.eye(3)), size

  def _joint_state(self, verb: str, name: str) -> Test:
    owner = self._problem.owner(name)
    passes = _JOINT_TESTS[_categories(self._problem)[owner]][verb]
    addresses = joints_of(self._problem, self._model, name)
    if not addresses.size:
      raise KeyError(name)
    combine = np.any if verb in ("open", "turnon") else np.all
    return lambda result: combine(passes(result.qpos[:, addresses]), axis=-1)


def joints_of(
  problem: bddl.Problem, model: mujoco.MjModel, name: str
) -> np.ndarray:
  """Returns where a fixture's joints are in qpos, or a drawer's region's."""
  if name in problem.regions:
    return model.jnt_qposadr[model.jnt_bodyid == model.site(name).bodyid]
  root = model.body(scene.root_body(name)).id
  return model.jnt_qposadr[model.body_rootid[model.jnt_bodyid] == root]


def _site_pose(
  site: int, result: engine.StepResult
) -> tuple[np.ndarray, np.ndarray]:
  return result.site_pos[:, site], result.site_rotation[:, site]


def _categories(problem: bddl.Problem) -> dict[str, str]:
  layout = mjcf.Layout.of(problem)
  return dict(layout.objects + layout.fixtures)
