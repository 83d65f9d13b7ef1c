"""A scripted expert for LIBERO's pick-and-place tasks.

It reads the simulator's state and remembers nothing, so it can take over from
any state, such as one that a learned policy has reached.
"""

import copy
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.spatial import transform

from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine

# The tasks that it solves: each moves one object, with the hand pointing down.
TASKS = {
  "libero_object": (0, 1, 2, 3, 4, 5, 6, 7, 8, 9),
  "libero_goal": (1, 2, 4, 6, 8),
}

_OPEN, _CLOSE = -1.0, 1.0
_FINGER_BODIES = ("gripper0_leftfinger", "gripper0_rightfinger")
_POINTING_DOWN = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])

# All lengths are in metres.
_GRASP_DEPTH = 0.028  # How far below an object's top the fingers close.
_LOWEST_GRASP = 0.01
_FINGER_TRAVEL = 0.04
# A bowl is wider than the gripper, so it is held by its rim.
_GRASP_OFFSETS = {
  "akita_black_bowl": (0.0, 0.045),
  "cream_cheese": (-0.018, 0.0),
}
_TALLEST_OBJECT = 0.16
_BASKET_DROP_HEIGHT = 0.05


class Situation(NamedTuple):
  """What the expert knows of one state. Positions are in the world's frame.

  Attributes:
    hand: The point between the fingertips.
    hand_rotation: Its orientation, `[3, 3]`.
    finger_gap: The distance between the fingers.
    grasp: Where the hand should close on the object.
    base: The middle of the object's underside.
    destination: Where that should end up.
    is_holding: Whether the fingers are pressing on the object.
  """

  hand: np.ndarray
  hand_rotation: np.ndarray
  finger_gap: float
  grasp: np.ndarray
  base: np.ndarray
  destination: np.ndarray
  is_holding: bool


class Expert:
  """Solves one task.

  Attributes:
    target: The object to move.
    receptacle: The object or fixture that it goes on or in.
  """

  def __init__(
    self,
    problem: bddl.Problem,
    editor: scene_editor.SceneEditor,
    start: engine.Start,
  ):
    """Measures the objects, which must stand upright in `start`."""
    ((verb, self.target, self._place),) = problem.goal
    self.receptacle = problem.owner(self._place)
    self._editor = copy.deepcopy(editor)
    self._pose(start)
    data = self._editor.data
    bottom, top = self._editor.heights(self.target)
    origin_height = self._editor.pose(self.target)[2]
    grasp_height = max(top - _GRASP_DEPTH, bottom + _LOWEST_GRASP)
    sideways = _GRASP_OFFSETS.get(problem.objects[self.target], (0.0, 0.0))
    self._origin_to_grasp = np.array([*sideways, grasp_height - origin_height])
    self._origin_to_base = np.array([0.0, 0.0, bottom - origin_height])
    self._grasp_depth = top - grasp_height
    self._surface = bottom
    receptacle_bottom, receptacle_top = self._editor.heights(self.receptacle)
    if verb == "in":
      self._drop_height = receptacle_bottom + _BASKET_DROP_HEIGHT
      self._carry_height = self._surface + _TALLEST_OBJECT + 0.02
    elif self._place == self.receptacle:
      self._drop_height = receptacle_bottom + 0.008
      self._carry_height = receptacle_top + 0.04
    else:
      self._drop_height = data.site(self._place).xpos[2]
      self._carry_height = self._drop_height + 0.05

  def survey(self, state: engine.Start) -> Situation:
    """Reads a state of the simulator."""
    self._pose(state)
    data = self._editor.data
    grip = data.site(scene.GRIP_SITE)
    origin = self._editor.pose(self.target)[:3]
    if self._place == self.receptacle:
      place = data.body(scene.root_body(self._place)).xpos
    else:
      place = data.site(self._place).xpos
    grasp = origin + self._origin_to_grasp
    left, right = state.qpos[controller.FINGERS]
    is_closing = (state.gripper[0] + 1) * _FINGER_TRAVEL < left - right
    # Contacts with a bowl's thin, light rim come and go from step to step.
    is_on_rim = (
      left - right < 0.014 and np.linalg.norm(grasp - grip.xpos) < 0.025
    )
    return Situation(
      hand=grip.xpos.copy(),
      hand_rotation=grip.xmat.reshape(3, 3).copy(),
      finger_gap=left - right,
      grasp=grasp,
      base=origin + self._origin_to_base,
      destination=np.append(place[:2], self._drop_height),
      is_holding=bool(is_closing and (is_on_rim or self._both_fingers_touch())),
    )

  def act(self, state: engine.Start) -> np.ndarray:
    """Returns LIBERO's action: a move, a turn and the gripper's command."""
    now = self.survey(state)
    to_go = now.destination - now.base
    if np.linalg.norm(to_go[:2]) < 0.02 and to_go[2] > -0.004:
      move, gripper = np.zeros(3), _OPEN
    elif now.is_holding:
      move, gripper = self._carry(now), _CLOSE
    else:
      move, gripper = self._reach(now)
    move = move / controller.METRES_PER_UNIT
    # Scaled as a pair, so that the hand keeps its heading at full speed.
    move[:2] /= max(1.0, np.abs(move[:2]).max())
    turn = transform.Rotation.from_matrix(_POINTING_DOWN @ now.hand_rotation.T)
    action = [*move, *turn.as_rotvec(), gripper]
    return np.clip(action, -1.0, 1.0)

  def project(
    self, state: engine.Start, points: np.ndarray, camera: str
  ) -> np.ndarray:
    """Returns the row and column of points in a policy's image, from 0 to 1."""
    self._pose(state)
    model, data = self._editor.model, self._editor.data
    mujoco.mj_comPos(model, data)
    mujoco.mj_camlight(model, data)
    view = data.camera(scene.CAMERAS[camera])
    right, up, back = ((points - view.xpos) @ view.xmat.reshape(3, 3)).T
    field_of_view = np.radians(model.cam_fovy[view.id])
    extent = 2 * np.tan(field_of_view / 2) * np.maximum(-back, 1e-3)
    # The policy's images are mirrored left to right.
    return 0.5 - np.stack([up, right], axis=-1) / extent[:, None]

  def _reach(self, now: Situation) -> tuple[np.ndarray, float]:
    """Descends on the object through a funnel, and closes at its bottom."""
    offset = now.grasp - now.hand
    distance = np.linalg.norm(offset[:2])
    if distance < 0.012 and offset[2] > -0.012:
      return offset, _CLOSE
    above_top = self._grasp_depth + 0.015
    above_all = max(self._surface + _TALLEST_OBJECT - now.grasp[2], 0) + 0.045
    height = np.interp(
      distance, [0.008, 0.025, 0.09], [0, above_top, above_all]
    )
    if now.finger_gap < 0.06:
      height = max(height, above_top)  # The fingers must open first.
    return _over_obstacles(offset, height), _OPEN

  def _carry(self, now: Situation) -> np.ndarray:
    """Lifts the object, takes it across, and lowers it through a funnel."""
    offset = now.destination - now.base
    distance = np.linalg.norm(offset[:2])
    lift = self._carry_height - self._drop_height
    height = np.interp(distance, [0.012, 0.05], [-0.015, lift])
    return _over_obstacles(offset, height)

  def _both_fingers_touch(self) -> bool:
    model, data = self._editor.model, self._editor.data
    mujoco.mj_collision(model, data)
    bodies = model.body_weldid[model.geom_bodyid[data.contact.geom]]
    target = model.body(scene.root_body(self.target)).id
    touching = bodies[(bodies == target).any(axis=1)]
    return all(model.body(finger).id in touching for finger in _FINGER_BODIES)

  def _pose(self, state: engine.Start) -> None:
    self._editor.load(state.qpos, state.fixture_pos, state.fixture_quat)
    mujoco.mj_kinematics(self._editor.model, self._editor.data)


def _over_obstacles(offset: np.ndarray, height: float) -> np.ndarray:
  """Heads for a point `height` above a goal, rising first if far below it."""
  rise = offset[2] + height
  most_sideways = np.interp(rise, [0.02, 0.07], [0.06, 0.004])
  distance = max(np.linalg.norm(offset[:2]), most_sideways)
  return np.append(offset[:2] * most_sideways / distance, rise)
