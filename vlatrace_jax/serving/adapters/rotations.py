"""X-VLA's six values for a rotation outside LIBERO: two columns, row by row."""

import numpy as np
from scipy.spatial import transform

Rotation = transform.Rotation


def to_six(rotation: transform.Rotation) -> np.ndarray:
  """Returns a rotation's six values."""
  return rotation.as_matrix()[:, :2].ravel()


def from_six(six: np.ndarray) -> transform.Rotation:
  """Returns the nearest rotation, or raises `FloatingPointError` for none."""
  with np.errstate(invalid="raise", divide="raise"):
    first = six[::2] / np.linalg.norm(six[::2])
    second = six[1::2] - first * (first @ six[1::2])
    second /= np.linalg.norm(second)
  columns = [first, second, np.cross(first, second)]
  return Rotation.from_matrix(np.stack(columns, axis=1))
