"""Which objects the gripper touches, from positions alone, in NumPy or JAX.

Both engines then give the same answer, and neither has to keep its contacts.
"""

from typing import Any

import numpy as np

from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import scene

# The fingers and the palm as boxes, about the point between the fingertips.
_CENTRES = np.array([[0, -0.005, 0.019], [0, 0.005, 0.019], [0, 0, 0.056]], "f")
_HALVES = np.array([[0.014, 0.004, 0.031]] * 2 + [[0.011, 0.05, 0.011]], "f")
_SLIDES = np.array([[0, -1, 0], [0, 1, 0]], "f")
# Each object as a box with a radius around it.
_CORES = np.array([[scene.RADIUS] * 3] * 2 + [[0, 0, 0], [0.017, 0, 0]], "f")
_RADII = np.array([0, 0, scene.RADIUS, scene.RADIUS], "f")
_GAP = 2e-4  # Metres.


def touching(qpos: Any) -> Any:
  """Returns whether the gripper touches each object, `[slots, objects]`."""
  xp = qpos.__array_namespace__()
  hand = arm.pose(qpos)
  half_yaw, zero = hand[:, 3] / 2, xp.zeros_like(hand[:, 3])
  turn = _matrix(
    xp.stack([xp.cos(half_yaw), zero, zero, xp.sin(half_yaw)], axis=-1)
  )
  free = qpos[:, scene.ROBOT_JOINTS :].reshape(len(qpos), -1, 7)
  # In the hand's frame. Sums, since a GPU would round a matrix product.
  offsets = (free[..., :3] - hand[:, None, :3])[..., None] * turn[:, None]
  axes = _matrix(free[..., 3:])[..., None, :] * turn[:, None, ..., None]
  axes = axes.sum(axis=2)[:, None]  # [slots, 1, objects, hand's, object's]
  slid = xp.concat(
    [qpos[:, 4:6, None] * _SLIDES, 0 * hand[:, None, :3]], axis=1
  )
  apart = offsets.sum(axis=2)[:, None] - (_CENTRES + slid)[:, :, None]
  halves = _HALVES[:, None]
  along_hand = (
    xp.abs(apart) - halves - (xp.abs(axes) * _CORES[:, None]).sum(axis=-1)
  )
  along_object = (
    xp.abs((apart[..., None] * axes).sum(axis=-2))
    - _CORES
    - (xp.abs(axes) * halves[..., None]).sum(axis=-2)
  )
  first, second = (
    xp.linalg.norm(xp.maximum(gaps, 0), axis=-1)
    for gaps in (along_hand, along_object)
  )
  return xp.any(xp.maximum(first, second) < _RADII + _GAP, axis=1)


def _matrix(quaternion: Any) -> Any:
  xp = quaternion.__array_namespace__()
  w, x, y, z = xp.unstack(quaternion, axis=-1)
  rows = [
    [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
    [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
    [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
  ]
  return 2 * xp.stack([xp.stack(row, axis=-1) for row in rows], axis=-2)
