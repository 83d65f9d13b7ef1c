"""OpenVLA in SimplerEnv, whose own wrapper differs from the LIBERO pipeline."""

import functools

import numpy as np
from scipy.spatial import transform

STATISTICS = "bridge_orig"


def resize(image: np.ndarray, size: int) -> np.ndarray:
  """Averages over each new pixel's area, as OpenCV's INTER_AREA shrinks."""
  rows, columns = (_shares(side, size) for side in image.shape[:2])
  channels = np.moveaxis(image.astype(np.float32), -1, 0)
  return np.moveaxis(rows @ channels @ columns.T, 0, -1).round().astype("u1")


def with_axis_angles(actions: np.ndarray) -> np.ndarray:
  """Turns the data's roll, pitch and yaw into what the controller takes."""
  turns = transform.Rotation.from_euler("xyz", actions[:, 3:6]).as_rotvec()
  return np.concatenate([actions[:, :3], turns, actions[:, 6:]], axis=1)


@functools.lru_cache(maxsize=8)
def _shares(old: int, new: int) -> np.ndarray:
  edges = np.linspace(0, old, new + 1)
  covered = np.clip(edges[:, None] - np.arange(old), 0, 1)
  return (np.diff(covered, axis=0) * new / old).astype(np.float32)
