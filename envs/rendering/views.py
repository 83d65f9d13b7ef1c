"""What a camera can see, judged a box at a time."""

import itertools
from typing import NamedTuple

import numpy as np

# Metres by which a box is shrunk before it hides anything.
_INSET = 1e-3
_CUBE = np.array(list(itertools.product((-1, 1), repeat=3))).T


class View(NamedTuple):
  """A camera, and which pixels of its square image are to be drawn.

  Attributes:
    matrix: Maps a homogeneous point to x and y in pixels times depth, and
      depth, `[3, 4]`.
    near: The least depth that is drawn.
    wanted: The pixels that must come out right, bottom row first.
    samples: A pixel is divided into n by n cells, and in each column one is
      sampled at its centre. These are their rows. n is a power of two.
    hidden: Convex regions in which nothing shows, each as planes that are
      negative inside it, `[planes, 4]`.
  """

  matrix: np.ndarray
  near: float
  wanted: np.ndarray
  samples: tuple[int, ...]
  hidden: tuple[np.ndarray, ...] = ()

  def eye(self) -> np.ndarray:
    """Returns the camera's position as a homogeneous point."""
    return np.append(np.linalg.solve(self.matrix[:, :3], -self.matrix[:, 3]), 1)

  def focal_length(self) -> float:
    """Returns the pixels across a unit of length at a unit of depth."""
    return float(np.linalg.norm(np.cross(*self.matrix[::2, :3])))

  def window(self) -> tuple[int, int, int, int]:
    """Returns the left, bottom, right and top of the wanted pixels."""
    x, y = (np.flatnonzero(self.wanted.any(axis)).tolist() for axis in (0, 1))
    return (x[0], y[0], x[-1] + 1, y[-1] + 1) if x else (0, 0, 0, 0)


def box_corners(poses: np.ndarray, boxes: np.ndarray) -> np.ndarray:
  """Places boxes in the world.

  Args:
    poses: `[boxes, 4, 4]`.
    boxes: Each one's centre and half its sides, `[boxes, 6]`.

  Returns:
    Their corners in homogeneous coordinates, `[boxes, 4, 8]`.
  """
  local = boxes[:, :3, None] + boxes[:, 3:, None] * _CUBE
  return poses[..., :3] @ local + poses[..., 3:]


def outlines(corners: np.ndarray, view: View) -> list[tuple[slice, slice]]:
  """Returns rows and columns outside which each box leaves no mark."""
  size = len(view.wanted)
  x, y, depth = np.moveaxis(view.matrix @ corners, 1, 0)
  with np.errstate(all="ignore"):
    flat = np.array([y, x]) / depth
  edges = np.array([flat.min(axis=2) - 1, flat.max(axis=2) + 2])
  around_the_camera = depth.min(axis=1) < view.near
  edges[0, :, around_the_camera], edges[1, :, around_the_camera] = 0, size
  sides = np.array([x, y, size * depth - x, size * depth - y])
  unseen = (sides < 0).all(axis=2).any(axis=0)
  for region in view.hidden:
    unseen |= (region @ corners < 0).all(axis=(1, 2))
  edges[..., unseen | np.isnan(edges).any(axis=(0, 1))] = 0
  return [
    (slice(*rows), slice(*columns))
    for rows, columns in edges.clip(0, size).astype(int).T.tolist()
  ]


def with_occluder(view: View, poses: np.ndarray, sizes: np.ndarray) -> View:
  """Also hides what is behind the face of a solid box that looks the largest.

  Args:
    view: The camera.
    poses: The boxes' poses, `[boxes, 4, 4]`.
    sizes: Half their sides, `[boxes, 3]`.

  Returns:
    The view with one more hidden region, such as the space under a table.
  """
  to_local = np.linalg.inv(poses.astype(float))
  eyes = (to_local @ view.eye())[:, :3]
  heights = np.abs(eyes) - sizes  # Over each axis's nearer face.
  # A face that the near plane may cut open hides nothing.
  whole = heights > view.near * (1 + len(view.wanted) / view.focal_length())
  ahead = poses[:, :, 3] @ view.matrix[2] > 0
  distances = np.linalg.norm(eyes, axis=1, keepdims=True) + view.near
  areas = sizes[:, [1, 2, 0]] * sizes[:, [2, 0, 1]]
  apparent_size = areas * heights / distances**3 * whole * ahead[:, None]
  if not apparent_size.any():
    return view
  box, axis = divmod(int(apparent_size.argmax()), 3)
  eye, size = np.append(eyes[box], 1), sizes[box] - _INSET
  face = np.append(np.eye(3)[axis] * np.sign(eye[axis]), -size[axis])
  planes = [face]
  for other, sign in itertools.product({0, 1, 2} - {axis}, (-1, 1)):
    # Through the eye and one edge of the face.
    side = np.append(np.eye(3)[other] * sign, -sizes[box, other] + _INSET)
    top = np.append(face[:3], -sizes[box, axis])
    planes.append(side - top * (side @ eye) / (top @ eye))
  return view._replace(hidden=(*view.hidden, planes @ to_local[box]))
