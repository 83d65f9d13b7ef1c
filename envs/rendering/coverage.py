"""Finds the triangles that may colour an image, without OpenGL.

LIBERO's meshes have several triangles for each pixel. Most face away, lie out
of view, are hidden, or fall between the points at which pixels are sampled. A
software rasterizer spends most of its time on those, and NumPy is quicker at
setting them aside. Where there is doubt, a triangle is kept.
"""

from collections.abc import Sequence
import functools
import math
from typing import NamedTuple

import numpy as np

from vlatrace_jax.envs.rendering import views

# In pixels. A rasterizer moves a vertex by up to 1/512 as it rounds, and its
# single-precision transform differs from ours by less than that again.
_SLACK = 1 / 200
# A triangle hides another only from this share of its depth, or less.
_CLEARLY_NEARER = 0.9995
# Larger triangles are kept untested.
_MOST_CELLS_A_SIDE = 30
_MOST_SAMPLES = 32
_UNTESTED = _MOST_SAMPLES + 1


class Surface(NamedTuple):
  """A mesh's shape.

  Attributes:
    points: Positions in homogeneous coordinates, `[4, points]`.
    corners: Each triangle's points, anticlockwise from outside,
      `[3, triangles]`.
    planes: Each triangle's plane, scaled by its inradius, `[4, triangles]`.
    radius: The farthest point's distance from the origin.
  """

  points: np.ndarray
  corners: np.ndarray
  planes: np.ndarray
  radius: float

  @classmethod
  def of(cls, points: np.ndarray, corners: np.ndarray) -> "Surface":
    """Prepares `[points, 3]` positions and their `[triangles, 3]` corners."""
    first, second, third = points.astype(float).take(corners.T, axis=0)
    edges = np.array([second - first, third - second, first - third])
    perimeter = np.sqrt(np.einsum("eti,eti->et", edges, edges)).sum(axis=0)
    normals = np.cross(edges[0], edges[1]).T / np.maximum(perimeter, 1e-30)
    planes = np.vstack([normals, -np.einsum("it,ti->t", normals, first)])
    columns = np.vstack([points.T, np.ones(len(points))])
    return cls(
      np.ascontiguousarray(columns, np.float32),
      np.ascontiguousarray(corners.T, np.int32),
      np.ascontiguousarray(planes, np.float32),
      float(np.linalg.norm(points, axis=1).max()),
    )


class PosedSurface(NamedTuple):
  """A surface, its `[4, 4]` pose, and whether it hides what lies behind it."""

  surface: Surface
  pose: np.ndarray
  solid: bool


class _Candidates(NamedTuple):
  """Triangles whose bounding box holds a sample.

  Attributes:
    box: The kind of each one's box, for `_samples_in_boxes`.
    start: Its first column and row of cells, `[2, triangles]`.
    corners: x and y in cells, and depth, `[3, corners, triangles]`.
    solid: As in `PosedSurface`.
  """

  box: np.ndarray
  start: np.ndarray
  corners: np.ndarray
  solid: np.ndarray


def visible(
  parts: Sequence[PosedSurface], view: views.View
) -> list[np.ndarray]:
  """Returns each part's triangles that may show, in their order."""
  if not parts:
    return []
  eye, focal_length = view.eye(), view.focal_length()
  window = np.array(view.window(), np.float32).reshape(2, 2, 1)
  low, high = window * len(view.samples)
  with np.errstate(all="ignore"):
    rows, found = [], []
    for part in parts:
      facing = _facing(part, eye, focal_length)
      kept, candidates = _candidates(part, facing, view, low, high)
      rows.append(kept)
      found.append(candidates)
    joined = [
      np.concatenate(field, axis=-1) for field in zip(*found, strict=True)
    ]
    shows = _may_be_nearest(_Candidates(*joined), view)
  ends = np.cumsum([len(triangles) for triangles in rows[:-1]], dtype=int)
  return [
    triangles.compress(shown)
    for triangles, shown in zip(rows, np.split(shows, ends), strict=True)
  ]


def _facing(
  part: PosedSurface, eye: np.ndarray, focal_length: float
) -> np.ndarray:
  local = np.ones(4, np.float32)
  local[:3] = (eye[:3] - part.pose[:3, 3]) @ part.pose[:3, :3]
  # Rounding can turn over a triangle that is seen almost edge-on.
  reach = math.hypot(*local[:3]) + part.surface.radius
  doubt = 1.5 * _SLACK * reach**2 / focal_length
  return (local @ part.surface.planes > -doubt).nonzero()[0]


def _candidates(
  part: PosedSurface,
  rows: np.ndarray,
  view: views.View,
  low: np.ndarray,
  high: np.ndarray,
) -> tuple[np.ndarray, _Candidates]:
  """Keeps the `rows` whose box holds a sample from cell `low` to `high`."""
  surface, cells = part.surface, len(view.samples)
  corners = surface.corners.take(rows, axis=1, mode="clip").astype(np.intp)
  # Samples lie at whole numbers of cells.
  to_cells = np.array([[cells, 0, -0.5], [0, cells, -0.5], [0, 0, 1]])
  points = np.float32(to_cells @ view.matrix @ part.pose) @ surface.points
  depth = points[2]

  # One bit for each region that hides a point. A triangle whose three points
  # share a bit is hidden as a whole.
  lost = (depth < view.near * _CLEARLY_NEARER).view(np.uint8)
  for region in view.hidden:
    planes = (region @ part.pose).astype(np.float32)
    if planes[:, 3].max() < surface.radius * _longest(planes):
      lost += lost + ((planes @ surface.points).max(axis=0) < 0)
  if lost.any():
    first, second, third = lost.take(corners, mode="clip")
    (kept,) = (first & second & third == 0).nonzero()
    rows, corners = rows.take(kept), corners.take(kept, axis=1, mode="clip")

  # Four short integers for each point, whose minimum is a bounding box.
  points[:2] /= depth
  slack = np.float32(_SLACK * cells)
  edges = np.empty((2, 2, len(depth)), np.float32)
  np.subtract(points[:2], slack, out=edges[0])
  np.subtract(-slack, points[:2], out=edges[1])
  least = np.array([low, 1 - high])
  np.maximum(edges, least, out=edges)
  np.minimum(edges, np.array([high, 1 - low]), out=edges)
  if (too_near := depth < view.near / _CLEARLY_NEARER).any():
    edges[..., too_near], points[:, too_near] = least, np.nan
  bounds = np.stack([*np.ceil(edges).astype(np.int16).reshape(4, -1)], axis=1)
  first, second, third = bounds.take(corners, axis=0, mode="clip")
  bounds = np.minimum(np.minimum(first, second), third).T.copy()
  start, most = bounds[:2], _MOST_CELLS_A_SIDE + 1
  extent = np.minimum(1 - bounds[2:] - start, most)
  extent = extent * cells + (start & cells - 1)
  box = extent[0].astype(np.int32) * ((most + 1) * cells) + extent[1]

  counts, _ = _samples_in_boxes(view.samples)
  (kept,) = (counts.take(box, mode="clip") > 0).nonzero()
  corners = corners.take(kept, axis=1, mode="clip")
  return rows.take(kept), _Candidates(
    box.take(kept),
    start.take(kept, axis=1, mode="clip"),
    points.take(corners, axis=1, mode="clip"),
    np.full(len(kept), part.solid),
  )


def _longest(planes: np.ndarray) -> float:
  return math.sqrt((planes[:, :3] ** 2).sum(axis=1).max())


def _may_be_nearest(found: _Candidates, view: views.View) -> np.ndarray:
  """Returns which triangles may be the nearest at some wanted sample."""
  cells, size = len(view.samples), len(view.wanted)
  counts, offsets = _samples_in_boxes(view.samples)
  count = counts.take(found.box)
  shows = (count == _UNTESTED) | np.isnan(found.corners[2].sum(axis=0))
  count[shows] = 0
  # With the fullest boxes first, those that have a k-th sample are a prefix.
  boxes_with_sample = np.bincount(count, minlength=2)[:0:-1].cumsum()[::-1]
  order = np.argsort(~count, kind="stable")[: boxes_with_sample[0]]
  box = found.box.take(order).astype(np.intp)
  start = found.start.take(order, axis=1, mode="clip")
  x, y, depth = found.corners.take(order, axis=2, mode="clip")
  x -= start[0].astype(np.float32)
  y -= start[1].astype(np.float32)

  # For each edge, a * across + b * up + c from the box's start is above 1 well
  # inside it, and below -1 well outside.
  next_x, next_y = x[[1, 2, 0]], y[[1, 2, 0]]
  a, b, c = y - next_y, next_x - x, x * next_y - y * next_x
  slack = np.float32(_SLACK * cells)
  doubt = np.abs(a) + np.abs(b) + 4 * slack
  # A camera's matrix has a negative determinant, unless it looks in a mirror.
  doubt *= slack if np.linalg.det(view.matrix[:, :3]) < 0 else -slack
  for term in (a, b, c):
    term /= doubt

  # A depth for each sample, by column of cells and row of pixels.
  nearest = np.where(view.wanted.T, np.float32(np.inf), np.float32(0))
  nearest = nearest.repeat(cells, axis=0).ravel()
  back = np.where(found.solid.take(order), depth.max(axis=0), np.inf)
  first_cell = start[0].astype(np.int32) * (size * cells) + start[1]
  hits, samples = [], []
  for offset, number in zip(offsets, boxes_with_sample, strict=False):
    across, up = offset.take(box[:number], axis=1, mode="clip")
    inside = a[:, :number] * across
    inside += b[:, :number] * up
    inside += c[:, :number]
    inside = inside.min(axis=0)
    (hit,) = (inside > -1).nonzero()
    cell = (across * (size * cells) + up).take(hit).astype(np.int32)
    sample = ((cell + first_cell.take(hit)) // cells).astype(np.intp)
    (sure,) = (inside.take(hit) > 1).nonzero()
    np.minimum.at(nearest, sample.take(sure), back.take(hit.take(sure)))
    hits.append(hit)
    samples.append(sample)
  hit, sample = np.concatenate(hits), np.concatenate(samples)
  front = depth.min(axis=0) * _CLEARLY_NEARER
  shows[order.take(hit.compress(front.take(hit) < nearest.take(sample)))] = True
  return shows


@functools.cache
def _samples_in_boxes(
  samples: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
  """Lists the samples in each kind of box, by its size and place in a pixel.

  Args:
    samples: As in `views.View`.

  Returns:
    Their count or `_UNTESTED`, `[kinds]`, and their column and row from the
    box's start, `[_MOST_SAMPLES, 2, kinds]`.
  """
  cells, most = len(samples), _MOST_CELLS_A_SIDE + 1
  shape = (most + 1, cells, most + 1, cells)
  width, left, height, bottom = np.indices(shape).reshape(4, -1)
  counts = np.zeros(len(width), int)
  offsets = np.zeros((_UNTESTED, 2, len(width)), np.float32)
  for column in range(most):
    first_row = (np.take(samples, (left + column) % cells) - bottom) % cells
    for row in first_row + np.arange(0, most, cells)[:, None]:
      (kinds,) = np.nonzero(
        (column < width) & (row < height) & (counts < _UNTESTED)
      )
      offsets[counts[kinds], 0, kinds] = column
      offsets[counts[kinds], 1, kinds] = row[kinds]
      counts[kinds] += 1
  counts[(np.maximum(width, height) == most) & (width * height > 0)] = _UNTESTED
  return counts.astype(np.uint8), offsets[:-1]
