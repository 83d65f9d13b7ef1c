"""Where a model's image tokens lie in an environment's images."""

import dataclasses
import functools

import numpy as np

RULES = ("area", "pixel")

_LEAST_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Geometry:
  """A family's flip, resize and crop, as far as they move a patch.

  Attributes:
    grid: Patches a side.
    crop: The share of each side that is kept, about the middle.
    padding_before: If an image is padded to a square, the share of the padding
      that goes on its top or left. None if it is stretched.
    turned: The cameras whose images are rotated by 180 degrees.
    leading: Tokens of each image that come before its grid.
  """

  grid: int
  crop: float = 1.0
  padding_before: float | None = None
  turned: tuple[str, ...] = ()
  leading: int = 0

  def heatmap(self, weights: np.ndarray, camera: str) -> np.ndarray:
    """Orders an image's tokens, `[..., tokens]`, like the original's rows."""
    patches = weights[..., self.leading :]
    return patches[..., ::-1] if camera in self.turned else patches

  def edges(self, shape: tuple[int, ...], camera: str) -> list[np.ndarray]:
    """Returns the grid's lines in an image: rows, then columns, in pixels."""
    lines = []
    for size in shape[:2]:
      side, before = size, 0.0
      if self.padding_before is not None:
        side = max(shape[:2])
        before = (side - size) * self.padding_before
      ends = np.linspace(1 - self.crop, 1 + self.crop, self.grid + 1) / 2
      line = ends * side - before
      lines.append(size - line[::-1] if camera in self.turned else line)
    return lines

  def assign(
    self, instances: np.ndarray, count: int, camera: str
  ) -> np.ndarray:
    """Returns the patches of each instance, `[RULES, count, patches]`.

    By area, an instance has every patch of which it covers a tenth, and at
    least the one that it covers most. So instances can share a patch. By pixel,
    one pixel decides each patch, as in the authors' toolkit.

    Args:
      instances: One camera's mask, `[height, width]`.
      count: How many instances the scene has.
      camera: Which camera.
    """
    (rows, at_rows), (columns, at_columns) = _weights(
      self, instances.shape, camera
    )
    names = np.arange(count, dtype=instances.dtype)[:, None, None]
    shares = rows @ (instances == names).astype(np.float32) @ columns.T
    shares = shares.reshape(count, -1)
    least = np.minimum(_LEAST_SHARE, shares.max(axis=1, keepdims=True))
    sampled = instances[np.ix_(at_rows, at_columns)] == names
    sampled &= np.outer(rows.sum(axis=1), columns.sum(axis=1)) > 0
    return np.stack(
      [(shares >= least) & (shares > 0), sampled.reshape(count, -1)]
    )


@functools.cache
def _weights(
  geometry: Geometry, shape: tuple[int, ...], camera: str
) -> list[tuple[np.ndarray, np.ndarray]]:
  """For each axis: every pixel's share of each patch, and the sampled pixel."""
  found = []
  for size, line in zip(shape, geometry.edges(shape, camera), strict=True):
    covered = np.clip(line[:, None] - np.arange(size), 0, 1)
    shares = np.diff(covered, axis=0) / (line[1] - line[0])
    sampled = np.linspace(line[0], line[-1] - 1, geometry.grid).round()
    found.append(
      (shares.astype(np.float32), sampled.clip(0, size - 1).astype(int))
    )
  return found
