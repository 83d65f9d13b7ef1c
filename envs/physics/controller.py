"""robosuite's operational-space arm controller and Panda gripper.

The functions take NumPy or JAX arrays with any leading batch axes, so that
every engine runs this one controller.
"""

from typing import Any, NamedTuple

import numpy as np

Array = Any  # A NumPy or a JAX array.

ARM_JOINTS = 7
FINGERS = slice(7, 9)
HOME_POSTURE = np.array(
  [0, -0.161037389, 0, -2.44459747, 0, 2.2267522, np.pi / 4]
)
METRES_PER_UNIT = 0.05

_RADIANS_PER_UNIT = 0.5
_STIFFNESS = 150.0
_POSTURE_STIFFNESS = 10.0
_TORQUE_LIMITS = np.array([80.0] * 5 + [12.0] * 2)
_GRIPPER_SPEED = 0.01  # For each substep, not each action.
_FINGER_TRAVEL = 0.04
_PSEUDO_INVERSE_CUTOFF = 1e-15


class Arm(NamedTuple):
  """The arm at one instant, seen from the grip site.

  Attributes:
    position: The site's position, `[..., 3]`.
    rotation: Its orientation, `[..., 3, 3]`.
    anchors: A point on each joint's axis, `[..., 7, 3]`.
    axes: Each joint's axis, `[..., 7, 3]`.
    mass: The mass matrix, armature included, `[..., 7, 7]`.
    bias: Gravity and Coriolis torques, `[..., 7]`.
    angles: Joint positions, `[..., 7]`.
    speeds: Joint velocities, `[..., 7]`.
  """

  position: Array
  rotation: Array
  anchors: Array
  axes: Array
  mass: Array
  bias: Array
  angles: Array
  speeds: Array


class Goal(NamedTuple):
  """The pose that the grip site is pulled towards during one action."""

  position: Array
  rotation: Array


def set_goal(
  arm: Arm, action: Array, previous_rotation: Array, *, absolute: bool = False
) -> Goal:
  """Turns an action, `[..., 7]`, into a goal.

  Args:
    arm: The arm now.
    action: A move or, if `absolute`, the grip site's position and axis-angle.
    previous_rotation: That of the last goal.
    absolute: Whether it is robosuite's `use_delta=False`.

  Returns:
    The goal.
  """
  if absolute:
    return Goal(action[..., :3], _rotation_matrix(action[..., 3:6]))
  xp = action.__array_namespace__()
  action = xp.clip(action, -1.0, 1.0)
  turn = action[..., 3:6] * _RADIANS_PER_UNIT
  # With no turn at all, the original keeps the old goal, not the current pose.
  keep = xp.all(turn == 0, axis=-1)[..., None, None]
  return Goal(
    arm.position + action[..., :3] * METRES_PER_UNIT,
    xp.where(keep, previous_rotation, _rotation_matrix(turn) @ arm.rotation),
  )


def torques(arm: Arm, goal: Goal, rest_posture: Array = HOME_POSTURE) -> Array:
  """Returns the arm's torques for one substep, `[..., 7]`.

  Args:
    arm: The arm now.
    goal: Where its hand is pulled.
    rest_posture: Where its joints are pulled, as far as the hand allows.
  """
  xp = arm.mass.__array_namespace__()
  levers = arm.position[..., None, :] - arm.anchors
  # The Jacobian, transposed: `[..., 7, 6]`, linear part first.
  columns = xp.concat([_cross(arm.axes, levers), arm.axes], axis=-1)
  twist = _apply(columns.mT, arm.speeds)
  misalignment = xp.sum(_cross(arm.rotation.mT, goal.rotation.mT), axis=-2) / 2
  error = xp.concat([goal.position - arm.position, misalignment], axis=-1)
  wanted = _STIFFNESS * error - 2 * _STIFFNESS**0.5 * twist

  mobility = columns.mT @ xp.linalg.solve(arm.mass, columns)
  posture = (
    _POSTURE_STIFFNESS * (rest_posture - arm.angles)
    - 2 * _POSTURE_STIFFNESS**0.5 * arm.speeds
  )
  # Position and orientation are uncoupled: each has its own task inertia.
  force = _solve(mobility[..., :3, :3], wanted[..., :3])
  moment = _solve(mobility[..., 3:, 3:], wanted[..., 3:])
  # Cancels whatever the posture torque would do to the hand.
  correction = _solve(mobility, _apply(columns.mT, posture))
  wrench = xp.concat([force, moment], axis=-1) - correction
  total = _apply(columns, wrench) + _apply(arm.mass, posture) + arm.bias
  return xp.clip(total, -_TORQUE_LIMITS, _TORQUE_LIMITS)


def move_gripper(gripper: Array, action: Array) -> Array:
  """Advances the gripper's state, `[..., 2]` in [-1, 1], by one substep."""
  xp = gripper.__array_namespace__()
  change = _GRIPPER_SPEED * xp.sign(action[..., 6:7]) * np.array([-1.0, 1.0])
  return xp.clip(gripper + change, -1.0, 1.0)


def controls(
  arm: Arm, goal: Goal, gripper: Array, rest_posture: Array = HOME_POSTURE
) -> Array:
  """Returns all nine actuators' inputs for one substep."""
  xp = gripper.__array_namespace__()
  fingers = (gripper + np.array([1.0, -1.0])) * _FINGER_TRAVEL / 2
  return xp.concat([torques(arm, goal, rest_posture), fingers], axis=-1)


def _apply(matrix: Array, vector: Array) -> Array:
  return (matrix @ vector[..., None])[..., 0]


def _solve(matrix: Array, vector: Array) -> Array:
  """Stands in for the original's pseudo-inverse, at a tenth of its cost."""
  xp = matrix.__array_namespace__()
  # The ridge is the pseudo-inverse's cutoff: it matters only at a singularity.
  cutoff = max(_PSEUDO_INVERSE_CUTOFF, float(xp.finfo(matrix.dtype).eps))
  ridge = cutoff * xp.linalg.trace(matrix)[..., None, None]
  damped = matrix + ridge * xp.eye(matrix.shape[-1])
  return xp.linalg.solve(damped, vector[..., None])[..., 0]


def _cross(a: Array, b: Array) -> Array:
  ahead, behind = np.array([1, 2, 0]), np.array([2, 0, 1])
  return a[..., ahead] * b[..., behind] - a[..., behind] * b[..., ahead]


def _rotation_matrix(turn: Array) -> Array:
  """Rodrigues' formula, for axis-angles `[..., 3]`."""
  xp = turn.__array_namespace__()
  angle = xp.linalg.vector_norm(turn, axis=-1)[..., None, None]
  axis = turn[..., None, :] / xp.where(angle > 0, angle, 1.0)
  skew = _cross(xp.eye(3), axis)
  return xp.eye(3) + xp.sin(angle) * skew + (1 - xp.cos(angle)) * skew @ skew
