"""The contacts of one pair of boxes or hulls, by separating axes.

Everything is in the frame of the pair's second shape, and a normal points from
the first to the second.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax.envs.physics import shapes

APART = 1.0  # The distance of a point that is no contact.
_SQUARE = np.array([[1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]], "f")
_PARALLEL = 1e-3  # Edges at a smaller angle have no reliable cross product.
# Two edges make the contact only if their normal is this far from a face's,
# so that a box lying almost flat rests on several points.
_ALMOST_FLAT = 0.995
_SKIN = 1e-6  # Metres.


class Pair(NamedTuple):
  """Two bounding boxes.

  Attributes:
    position: The first one's centre, `[3]`.
    rotation: Its orientation, `[3, 3]`.
    first: Its half sizes.
    second: The second one's.
    margin: The distance at which a contact begins.
  """

  position: Any
  rotation: Any
  first: Any
  second: Any
  margin: Any


class Points(NamedTuple):
  """Possible contacts: `[points]`, `[points, 3]` and one normal for all."""

  distance: Any
  position: Any
  normal: Any


def box_gaps(pair: Pair) -> tuple[jax.Array, jax.Array]:
  """Returns the gaps along 6 faces' axes and 9 edge pairs', and the axes."""
  own, other = pair.rotation.T, jnp.eye(3)
  crossed, usable = _unit(jnp.cross(own[:, None], other).reshape(9, 3))
  axes = jnp.concatenate([own, other, crossed])
  apart = -_dot(axes, pair.position)
  reach = _dot(jnp.abs(_dot(axes[:, None], own)), pair.first)
  gaps = jnp.abs(apart) - reach - _dot(jnp.abs(axes), pair.second)
  usable = jnp.concatenate([jnp.ones(6, bool), usable])
  return jnp.where(usable, gaps, -jnp.inf), axes * _sign(apart)[:, None]


def box_box(pair: Pair) -> Points:
  """Returns twelve points, of which at most eight are contacts."""
  gaps, axes = box_gaps(pair)
  face, edges = jnp.argmax(gaps[:6]), jnp.argmax(gaps[6:])
  flat = _face_points(pair, face, axes[face])
  crossed, gap = axes[6 + edges], gaps[6 + edges]
  steep = _dot(crossed, axes[face]) < _ALMOST_FLAT
  missed = flat.distance.min() >= pair.margin
  crossing = Points(
    jnp.full_like(flat.distance, APART).at[0].set(gap),
    _crossing(pair, edges // 3, edges % 3, crossed),
    crossed,
  )
  by_edges = (gap > gaps[face]) & (steep | missed)
  return _select(by_edges, crossing, flat)


def hull_hull(pair: Pair, first: shapes.Hull, second: shapes.Hull) -> Points:
  """Returns one point, as the original's MuJoCo does for a mesh."""

  def placed(points: jax.Array) -> jax.Array:
    return _dot(points[..., None, :], pair.rotation) + pair.position

  normals = _dot(first.planes[:, None, :3], pair.rotation)
  offsets = first.planes[:, 3] - _dot(normals, pair.position)
  corners, edges = placed(first.corners), placed(first.edges)
  # A box's edges run along its axes. Between two hulls these are only some of
  # the edge pairs, so they can touch a little early.
  along, _ = _unit(edges[:, 1] - edges[:, 0], 0.0)
  crossed, usable = _unit(jnp.cross(along[:, None], jnp.eye(3)).reshape(-1, 3))
  axes = jnp.concatenate([normals, second.planes[:, :3], crossed])
  usable = jnp.pad(usable, (len(axes) - len(usable), 0), constant_values=True)
  own, other = corners @ axes.T, second.corners @ axes.T
  ahead = other.min(axis=0) - own.max(axis=0)
  behind = own.min(axis=0) - other.max(axis=0)
  gaps = jnp.where(usable, jnp.maximum(ahead, behind), -jnp.inf)
  best = jnp.argmax(gaps)

  # The middle of the overlap, from the lengths of edge that lie inside it.
  grown = jnp.maximum(gaps[best], 0) * 2 + _SKIN
  ours = _clip(edges, second.planes[:, :3], second.planes[:, 3] - grown)
  theirs = _clip(second.edges, normals, offsets - grown)
  ends, inside = (
    jnp.concatenate(both) for both in zip(ours, theirs, strict=True)
  )
  weight = inside * (jnp.linalg.norm(ends[:, 1] - ends[:, 0], axis=-1) + _SKIN)
  middle = weight @ ends.mean(axis=1) / jnp.maximum(weight.sum(), _SKIN)
  return Points(
    jnp.where(inside.any(), gaps[best], APART)[None],
    middle[None],
    axes[best] * _sign(ahead[best] - behind[best]),
  )


def _face_points(pair: Pair, face: jax.Array, normal: jax.Array) -> Points:
  """Clips the nearest face of one box to the sides of the other's `face`."""
  of_first_box = face < 3
  boxes = (
    (pair.position, pair.rotation.T, pair.first),
    (jnp.zeros(3), jnp.eye(3), pair.second),
  )
  (origin, frame, half), (centre, other, size) = _select(
    of_first_box, boxes, boxes[::-1]
  )
  # A frame whose third axis leaves the face.
  order = (face + jnp.arange(1, 4)) % 3
  half = half[order]
  frame = frame[order].at[2].set(jnp.where(of_first_box, normal, -normal))
  other = _dot(other[:, None], frame)
  order = (jnp.argmax(jnp.abs(other[:, 2])) + jnp.arange(1, 4)) % 3
  other, size = other[order], size[order]
  centre = (
    _dot(frame, centre - origin) - _sign(other[2, 2]) * other[2] * size[2]
  )
  corners = centre + _dot((_SQUARE * size[:2])[:, None], other[:2].T)

  sides = jnp.concatenate([jnp.eye(3)[:2], -jnp.eye(3)[:2]])
  edges = jnp.stack([corners, jnp.roll(corners, -1, axis=0)], axis=1)
  ends, inside = _clip(edges, sides, -jnp.tile(half[:2], 2))
  # An end that was not cut is where the next edge starts.
  cut = (jnp.abs(edges[:, 1, :2]) > half[:2]).any(axis=1)
  # The face's own corners, lifted onto the other face.
  aside = _SQUARE * half[:2] - centre[:2]
  rise = -_dot(aside, other[2, :2]) / other[2, 2]
  lifted = jnp.concatenate([aside, rise[:, None]], axis=1)
  covered = (jnp.abs(_dot(lifted[:, None], other[:2])) < size[:2]).all(axis=1)

  points = jnp.concatenate([ends[:, 0], ends[:, 1], centre + lifted])
  distance = points[:, 2] - half[2]
  points = points.at[:, 2].add(-distance / 2)
  return Points(
    jnp.where(
      jnp.concatenate([inside, inside & cut, covered]), distance, APART
    ),
    origin + _dot(points[:, None], frame.T),
    normal,
  )


def _crossing(
  pair: Pair, own: jax.Array, other: jax.Array, normal: jax.Array
) -> jax.Array:
  """Returns the middle between the boxes' nearest edges along two axes."""
  axes = pair.rotation.T
  out = _sign(_dot(axes, normal)) * pair.first * (jnp.arange(3) != own)
  start = pair.position + _dot(pair.rotation, out)
  end = -_sign(normal) * pair.second * (jnp.arange(3) != other)
  along, across = axes[own], jnp.eye(3)[other]
  cosine, apart = _dot(along, across), end - start
  travel = _dot(apart, along - cosine * across)
  travel /= jnp.maximum(1 - cosine**2, _PARALLEL**2)
  start += along * jnp.clip(travel, -pair.first[own], pair.first[own])
  reach = pair.second[other]
  end += across * jnp.clip(_dot(start - end, across), -reach, reach)
  return (start + end) / 2


def _clip(
  edges: jax.Array, normals: jax.Array, offsets: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Cuts edges to what is behind all planes, and says where any is left."""
  start, end = (
    _dot(edges[:, side, None], normals) + offsets for side in (0, 1)
  )
  share = start / jnp.where(start == end, 1.0, start - end)
  enter = jnp.where(start > 0, share, 0.0).max(axis=1)
  leave = jnp.where(end > 0, share, 1.0).min(axis=1)
  inside = (enter <= leave) & ~((start > 0) & (end > 0)).any(axis=1)
  shares = jnp.clip(jnp.stack([enter, leave], axis=1), 0, 1)[..., None]
  return edges[:, :1] + shares * (edges[:, 1:] - edges[:, :1]), inside


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
  return jax.tree.map(
    functools.partial(jnp.where, condition), if_true, if_false
  )


def _unit(
  vectors: jax.Array, shortest: float = _PARALLEL
) -> tuple[jax.Array, jax.Array]:
  length = jnp.sqrt(_dot(vectors, vectors))
  usable = length > shortest
  return vectors / jnp.where(usable, length, 1.0)[..., None], usable


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
  # Written out, so that XLA fuses it with its neighbours.
  products = jnp.unstack(a * b, axis=-1)
  return sum(products[1:], products[0])


def _sign(value: jax.Array) -> jax.Array:
  return jnp.where(value < 0, -1.0, 1.0)
