"""OpenVLA's action statistics, and its gripper convention."""

import dataclasses
import hashlib
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Bounds:
  """The 1st and 99th percentiles of each value, which map to -1 and 1.

  Attributes:
    low: `[values]`.
    high: `[values]`.
    scaled: Which values are mapped. The others, such as the gripper, are not.
  """

  low: np.ndarray
  high: np.ndarray
  scaled: np.ndarray

  def unnormalize(self, x: Any) -> Any:
    """Maps from [-1, 1], in NumPy or JAX."""
    mapped = (x + 1) / 2 * (self.high - self.low) + self.low
    return x.__array_namespace__().where(self.scaled, mapped, x)

  def digest(self) -> str:
    """Returns a digest of the numbers, however their file was laid out."""
    numbers = np.concatenate([self.low, self.high, self.scaled]).astype("<f8")
    return hashlib.sha256(numbers.tobytes()).hexdigest()


def to_simulator(actions: Any) -> Any:
  """Turns the gripper's 0 (closed) to 1 (open) into 1 (close) or -1 (open)."""
  xp = actions.__array_namespace__()
  gripper = xp.sign(0.5 - actions[..., -1:])
  return xp.concat([actions[..., :-1], gripper], axis=-1)
