"""What every physics engine offers."""

import dataclasses
from typing import NamedTuple, Protocol

import mujoco
import numpy as np

SUBSTEPS = 25
# The original samples its sensors a little before an action ends. Poses, and
# so images, lag one more substep, since MuJoCo integrates after posing.
POSES_SEEN_AFTER = 23
FINGERS_SEEN_AFTER = 24


@dataclasses.dataclass(frozen=True)
class Start:
  """Where an episode begins, after the warm-up.

  Attributes:
    qpos: Joint positions: arm, fingers, movable objects, fixtures' joints.
    qvel: Joint velocities.
    seen_qpos: The slightly older positions that the first images show.
    seen_fingers: The finger positions in the first observation, `[2]`.
    fixture_pos: Each fixture's position, `[fixtures, 3]`.
    fixture_quat: Each fixture's orientation as wxyz, `[fixtures, 4]`.
    gripper: The gripper's internal state, `[2]`; `(1, -1)` is fully open.
    goal_rotation: The orientation that the controller is holding, `[3, 3]`.
  """

  qpos: np.ndarray
  qvel: np.ndarray
  seen_qpos: np.ndarray
  seen_fingers: np.ndarray
  fixture_pos: np.ndarray
  fixture_quat: np.ndarray
  gripper: np.ndarray
  goal_rotation: np.ndarray


@dataclasses.dataclass(frozen=True)
class PhysicsScene:
  """A scene with a Panda whose joints and actuators come first.

  Attributes:
    model: The whole scene.
    arm: The robot alone, without geoms.
    grip_site: The site that the controller moves.
    fixtures: The bodies that `Start.fixture_pos` places.
    absolute: Whether actions are poses to reach, not moves.
  """

  model: mujoco.MjModel
  arm: mujoco.MjModel
  grip_site: str
  fixtures: tuple[int, ...]
  absolute: bool = False


class StepResult(NamedTuple):
  """What slots hold after an action. Every field has a leading slot axis.

  Attributes:
    qpos: Joint positions after the last substep.
    qvel: Joint velocities then.
    gripper: The gripper's internal state then.
    seen_qpos: What the cameras and the hand's pose show.
    seen_fingers: What the finger sensors show.
    body_pos: Body positions before the last substep, as goals see them.
    site_pos: Site positions then.
    site_rotation: Site orientations then, `[slots, sites, 3, 3]`.
    sensors: The model's sensor values then.
    diverged: Whether a number went bad or a buffer overflowed.
  """

  qpos: np.ndarray
  qvel: np.ndarray
  gripper: np.ndarray
  seen_qpos: np.ndarray
  seen_fingers: np.ndarray
  body_pos: np.ndarray
  site_pos: np.ndarray
  site_rotation: np.ndarray
  sensors: np.ndarray
  diverged: np.ndarray


class Engine(Protocol):
  """Steps a batch of one scene. No slot's result depends on another's."""

  def reset(self, slot: int, start: Start) -> None:
    """Puts a slot at a start."""

  def step(self, slots: np.ndarray, actions: np.ndarray) -> StepResult:
    """Executes one action, `[len(slots), 7]`, in each of the sorted slots."""
