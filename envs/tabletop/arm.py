"""The arm's kinematics and controller, for NumPy and JAX arrays alike.

It is a SCARA arm: its hand always points down, and can move and turn about the
vertical. Actions and states are laid out as in LIBERO, so that one policy
interface serves both environments. All functions take any leading axes.
"""

from typing import Any

import numpy as np

from vlatrace_jax.envs.tabletop import scene

ACTION_WIDTH = 7
# The x, y, z and yaw that an action of 1 asks for, and their limits.
STRIDE = np.array([0.03, 0.03, 0.03, 0.3], np.float32)
LOWEST = np.array([-0.16, -0.22, 0.016, -1.5], np.float32)
HIGHEST = np.array([0.16, 0.22, 0.15, 1.5], np.float32)

_MOVES = np.array([0, 1, 2, 5])


def pose(qpos: Any) -> Any:
  """Returns the x, y, z and yaw of the point between the fingertips."""
  xp = qpos.__array_namespace__()
  shoulder, forearm = qpos[..., 0], qpos[..., 0] + qpos[..., 1]
  x = scene.BASE_X + scene.LINK * (xp.cos(shoulder) + xp.cos(forearm))
  y = scene.LINK * (xp.sin(shoulder) + xp.sin(forearm))
  return xp.stack([x, y, qpos[..., 2], forearm + qpos[..., 3]], axis=-1)


def joints(wanted: Any) -> Any:
  """Undoes `pose`: returns the shoulder, elbow, lift and wrist positions."""
  xp = wanted.__array_namespace__()
  x, y = wanted[..., 0] - scene.BASE_X, wanted[..., 1]
  half_elbow = xp.acos(xp.hypot(x, y) / (2 * scene.LINK))
  heading = xp.atan2(y, x)
  wrist = wanted[..., 3] - heading - half_elbow
  return xp.stack(
    [heading - half_elbow, 2 * half_elbow, wanted[..., 2], wrist], axis=-1
  )


def opening(qpos: Any) -> Any:
  """Returns the distance between the fingers."""
  return qpos[..., 4] + qpos[..., 5]


def controls(qpos: Any, action: Any) -> Any:
  """Returns the servos' targets for one step.

  Args:
    qpos: Joint positions.
    action: A move along and about x, y and z, each clipped to [-1, 1], and the
      gripper, which closes above 0. The arm cannot turn about x or y.
  """
  xp = qpos.__array_namespace__()
  move = xp.clip(action[..., _MOVES], -1, 1) * STRIDE
  wanted = xp.clip(pose(qpos) + move, LOWEST, HIGHEST)
  finger = xp.where(action[..., 6:] > 0, 0.0, scene.FINGER_TRAVEL)
  return xp.concat([joints(wanted), finger, finger], axis=-1)


def proprioception(qpos: np.ndarray) -> np.ndarray:
  """Returns hand position, axis-angle and finger positions, `[..., 8]`."""
  state = np.zeros((*qpos.shape[:-1], 8))
  state[..., _MOVES] = pose(qpos)
  state[..., 6:] = qpos[..., 4:6] * [1, -1]  # Signed as the Panda's are.
  return state
