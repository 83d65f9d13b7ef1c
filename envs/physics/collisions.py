"""Finds a scene's contacts in buffers of fixed size, and knows when they fill.

MJX's own stage keeps the nearest pairs by bounding sphere and the deepest
contacts, and drops the rest without a sign.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vlatrace_jax.envs.physics import colliders
from vlatrace_jax.envs.physics import shapes as shapes_lib

_BOX_PAIRS_AT_ONCE, _HULL_PAIRS_AT_ONCE = 64, 8


class Capacity(NamedTuple):
  """How much one episode's buffers hold.

  Attributes:
    near_pairs: Pairs whose world-aligned bounding boxes overlap.
    box_pairs: Pairs of boxes that touch.
    hull_pairs: Other pairs whose own bounding boxes overlap.
    contacts: Contact points.
  """

  near_pairs: int = 2048
  box_pairs: int = 256
  hull_pairs: int = 256
  contacts: int = 512


class Contacts(NamedTuple):
  """A row for each contact, and then rows that are `colliders.APART`.

  Attributes:
    geom: The two geoms, `[contacts, 2]`.
    distance: Negative where they overlap.
    position: `[contacts, 3]`.
    normal: From the first geom to the second, `[contacts, 3]`.
  """

  geom: Any
  distance: Any
  position: Any
  normal: Any


def find(
  shapes: shapes_lib.Shapes,
  position: jax.Array,
  rotation: jax.Array,
  margin: jax.Array,
  capacity: Capacity,
) -> tuple[Contacts, jax.Array]:
  """Returns the contacts, and whether some of them did not fit.

  Args:
    shapes: What collides.
    position: Of every geom of the model, `[geoms, 3]`.
    rotation: `[geoms, 3, 3]`.
    margin: `[geoms]`.
    capacity: The buffers' sizes.
  """
  rotation, margin = rotation[shapes.geom], margin[shapes.geom]
  centre = position[shapes.geom] + (rotation * shapes.centre[:, None]).sum(-1)
  reach = (jnp.abs(rotation) * shapes.half[:, None]).sum(-1) + margin[:, None]
  near = shapes.may_collide
  for low, high in zip((centre - reach).T, (centre + reach).T, strict=True):
    near &= (low[:, None] <= high) & (high[:, None] >= low)
  places, near_count = _first(near.ravel(), capacity.near_pairs)
  nearby = jnp.stack(jnp.divmod(places, len(near)), axis=1)

  def pair(both: jax.Array) -> colliders.Pair:
    a, b = both
    return colliders.Pair(
      ((centre[a] - centre[b])[:, None] * rotation[b]).sum(axis=0),
      (rotation[b][:, :, None] * rotation[a][:, None]).sum(axis=0),
      shapes.half[a],
      shapes.half[b],
      margin[a] + margin[b],
    )

  def overlap(both: jax.Array) -> jax.Array:
    return colliders.box_gaps(pair(both))[0].max() < pair(both).margin

  def boxes(both: jax.Array) -> colliders.Points:
    return colliders.box_box(pair(both))

  def hulls(both: jax.Array) -> colliders.Points:
    first, second = (
      shapes_lib.Hull(*(field[shape] for field in shapes.hull))
      for shape in both
    )
    return colliders.hull_hull(pair(both), first, second)

  def in_use(rows: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.arange(len(rows)) < count

  close = _map_first(overlap, nearby, near_count, 4 * _BOX_PAIRS_AT_ONCE)
  close &= in_use(nearby, near_count)
  boxed = shapes.is_box[nearby[:, 0]]
  overflow, groups = near_count > capacity.near_pairs, []
  for collide, wanted, size, at_once in (
    (boxes, close & boxed, capacity.box_pairs, _BOX_PAIRS_AT_ONCE),
    (hulls, close & ~boxed, capacity.hull_pairs, _HULL_PAIRS_AT_ONCE),
  ):
    places, count = _first(wanted, size)
    overflow |= count > size
    both = nearby[places]
    points = _map_first(collide, both, count, at_once)
    real = points.distance < margin[both].sum(axis=1, keepdims=True)
    real &= in_use(both, count)[:, None]
    points_per_pair = real.shape[1]
    groups.append(
      (
        real.ravel(),
        jnp.repeat(both, points_per_pair, axis=0),
        points.distance.ravel(),
        points.position.reshape(-1, 3),
        jnp.repeat(points.normal, points_per_pair, axis=0),
      )
    )
  real, *fields = map(jnp.concatenate, zip(*groups, strict=True))
  places, count = _first(real, capacity.contacts)
  both, distance, point, normal = (field[places] for field in fields)
  used, turn = in_use(both, count), rotation[both[:, 1]]
  contacts = Contacts(
    shapes.geom[both],
    jnp.where(used, distance, colliders.APART),
    centre[both[:, 1]] + (turn * point[:, None]).sum(axis=-1),
    (turn * normal[:, None]).sum(axis=-1),
  )
  return contacts, overflow | (count > capacity.contacts)


def _first(wanted: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
  """Returns where the first `size` true values are, and how many there are."""
  # Counting 32 at a time makes this several times cheaper than `jnp.nonzero`.
  bits = jnp.pad(wanted, (0, -len(wanted) % 32)).reshape(-1, 32)
  words = (bits << jnp.arange(32, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32)
  counts = jax.lax.population_count(words).astype(jnp.int32)
  through, ranks = jnp.cumsum(counts), jnp.arange(size, dtype=jnp.int32)
  word = jnp.minimum(jnp.searchsorted(through, ranks, "right"), len(words) - 1)
  rank, bit = ranks - (through - counts)[word], jnp.zeros(size, jnp.uint32)
  for stride in (16, 8, 4, 2, 1):
    below = words[word] & ((1 << (bit + stride)) - 1)
    skip = jax.lax.population_count(below).astype(jnp.int32) <= rank
    bit += skip.astype(jnp.uint32) * stride
  places = word * 32 + bit.astype(jnp.int32)
  return jnp.where(ranks < through[-1], places, 0), through[-1]


def _map_first(
  function: Callable[[jax.Array], Any],
  rows: jax.Array,
  count: jax.Array,
  at_once: int,
) -> Any:
  """Maps over at least the first `count` rows. Empty ones cost nothing."""
  at_once, batched = min(at_once, len(rows)), jax.vmap(function)

  def run(block: jax.Array, results: Any) -> Any:
    start = block * at_once
    return jax.tree.map(
      lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0),
      results,
      batched(jax.lax.dynamic_slice_in_dim(rows, start, at_once)),
    )

  blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(batched, rows))
  blocks = -(-jnp.minimum(count, len(rows)) // at_once)
  return jax.lax.fori_loop(0, blocks, run, blank)
