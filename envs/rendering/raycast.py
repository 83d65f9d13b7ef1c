"""A ray caster for MuJoCo's primitives, in JAX. It needs no OpenGL.

Pixels are sampled at their centres, as MuJoCo's own renderer does without
multisampling. There are no shadows, and a camera inside a geom does not see it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

# A hit is one integer: depth, then geom, then brightness. The nearest is then a
# minimum, and XLA makes one pass over the pixels for all geoms.
_GEOM_BITS, _SHADE_BITS = 5, 8
_DEPTH_STEPS = 2 ** (31 - _GEOM_BITS - _SHADE_BITS) - 1
_MOST_GEOMS = 2**_GEOM_BITS - 1
_MISS = np.iinfo(np.int32).max
_FARTHEST = 4.0  # Metres, which makes a step of depth 0.015 mm.
_AMBIENT = 0.45
_SKY = (0.80, 0.86, 0.92)

# Three arrays, not one with a last axis of 3, which would not vectorize.
_Vector = Sequence[Any]
_Hit = tuple[jax.Array, jax.Array]


class Geoms(NamedTuple):
  """A scene. Each field has a leading axis of geoms.

  Attributes:
    kinds: MuJoCo's geom types, in NumPy. A plane is endless.
    sizes: MuJoCo's sizes, in NumPy.
    positions: Centres.
    rotations: From each geom's frame to the world's.
    colors: RGB from 0 to 1.
  """

  kinds: np.ndarray
  sizes: np.ndarray
  positions: jax.Array
  rotations: jax.Array
  colors: jax.Array


class Camera(NamedTuple):
  """A pinhole that looks along its -z, with y up.

  Attributes:
    position: `[3]`.
    rotation: From its frame to the world's, `[3, 3]`.
    field_of_view: Degrees from top to bottom.
  """

  position: jax.Array
  rotation: jax.Array
  field_of_view: jax.Array


def render(
  geoms: Geoms, camera: Camera, light: Any, size: int, gain: Any = None
) -> tuple[jax.Array, jax.Array]:
  """Draws a square image, top row first.

  Args:
    geoms: What there is to see.
    camera: From where.
    light: The direction in which the light shines.
    size: Pixels a side.
    gain: What red, green and blue are multiplied by, each at most 1.

  Returns:
    RGB bytes, `[size, size, 3]`, and the geom in each pixel or else -1,
    `[size, size]`.
  """
  unknown = set(map(int, geoms.kinds)) - _SURFACES.keys()
  if unknown or len(geoms.kinds) > _MOST_GEOMS:
    raise ValueError(
      f"The ray caster draws up to {_MOST_GEOMS} planes, spheres, capsules, "
      f"cylinders and boxes, not these geom types: {geoms.kinds.tolist()}."
    )

  def to_local(vectors: Any) -> jax.Array:
    return (geoms.rotations * vectors[..., None]).sum(axis=-2)

  towards_light = -light / light.__array_namespace__().linalg.norm(light)
  half = jnp.tan(jnp.radians(camera.field_of_view) / 2)
  axes = camera.rotation.T * jnp.array([half, -half, -1.0])[:, None]
  # The barrier keeps XLA from redoing this for every pixel.
  origins, rights, downs, aheads, lights = jax.lax.optimization_barrier(
    [
      to_local(camera.position - geoms.positions),
      *map(to_local, axes),
      to_local(jnp.asarray(towards_light, jnp.float32)),
    ]
  )
  centres = (np.arange(size, dtype=np.float32) + 0.5) / size * 2 - 1
  across, down = np.tile(centres, size), np.repeat(centres, size)

  nearest = jnp.full(size * size, _MISS)
  for index, kind in enumerate(geoms.kinds):
    # One unit along a ray is one unit of depth.
    ray = [
      aheads[index, i] + across * rights[index, i] + down * downs[index, i]
      for i in range(3)
    ]
    depth, facing = _SURFACES[int(kind)](
      list(origins[index]),
      ray,
      list(lights[index]),
      geoms.sizes[index].tolist(),
    )
    steps = (depth * (_DEPTH_STEPS / _FARTHEST)).astype(jnp.int32)
    shade = (jnp.clip(facing, 0, 1) * (2**_SHADE_BITS - 1)).astype(jnp.int32)
    hit = (steps << _GEOM_BITS | index) << _SHADE_BITS | shade
    in_view = (depth > 0) & (depth < _FARTHEST)  # False for NaN.
    nearest = jnp.minimum(nearest, jnp.where(in_view, hit, _MISS))

  nearest = jax.lax.optimization_barrier(nearest).reshape(size, size)
  seen = jnp.where(nearest == _MISS, -1, nearest >> _SHADE_BITS & _MOST_GEOMS)
  lit = (nearest & 2**_SHADE_BITS - 1) / (2**_SHADE_BITS - 1)
  colors = jnp.concat([geoms.colors, jnp.array([_SKY])])
  colors = (colors if gain is None else colors * gain)[seen]
  image = colors * (_AMBIENT + (1 - _AMBIENT) * lit)[..., None]
  return (image * 255 + 0.5).astype(jnp.uint8), seen


# Each surface takes the ray's origin and direction and the direction to the
# light, in its own frame. It returns the depth, which is NaN for a miss, and
# the cosine between its normal and the light.


def _plane(origin: _Vector, ray: _Vector, light: _Vector, _: _Vector) -> _Hit:
  return -origin[2] / ray[2], light[2]


def _sphere(
  origin: _Vector, ray: _Vector, light: _Vector, size: _Vector
) -> _Hit:
  depth, _ = _round(origin, ray, size[0])
  return depth, _dot(_along(origin, ray, depth), light) / size[0]


def _capsule(
  origin: _Vector, ray: _Vector, light: _Vector, size: _Vector
) -> _Hit:
  radius, half, _ = size
  # Where a ray meets the endless tube says which of its spheres it meets first.
  tube, _ = _round(origin[:2], ray[:2], radius)
  height = origin[2] + tube * ray[2]
  centre = jnp.clip(jnp.where(tube > 0, height, origin[2]), -half, half)
  return _sphere([*origin[:2], origin[2] - centre], ray, light, size)


def _cylinder(
  origin: _Vector, ray: _Vector, light: _Vector, size: _Vector
) -> _Hit:
  enters, leaves = _round(origin[:2], ray[:2], size[0])
  side = _dot(_along(origin[:2], ray[:2], enters), light[:2]) / size[0]
  return _overlap(
    [(enters, leaves, side), _slab(origin[2], ray[2], light[2], size[1])]
  )


def _box(origin: _Vector, ray: _Vector, light: _Vector, size: _Vector) -> _Hit:
  return _overlap(list(map(_slab, origin, ray, light, size)))


def _round(origin: _Vector, ray: _Vector, radius: float) -> _Hit:
  """Returns where a ray enters and leaves a circle or a sphere."""
  inverse = 1 / _dot(ray, ray)
  middle = -_dot(origin, ray) * inverse
  # From the closest point: the textbook discriminant cancels for a far camera.
  closest = _along(origin, ray, middle)
  half = jnp.sqrt((radius**2 - _dot(closest, closest)) * inverse)
  return middle - half, middle + half


def _slab(origin: Any, ray: Any, light: Any, half: float) -> tuple[Any, ...]:
  inverse = 1 / jnp.where(ray == 0, 1e-12, ray)
  middle, spread = -origin * inverse, half * jnp.abs(inverse)
  return middle - spread, middle + spread, jnp.where(ray < 0, light, -light)


def _overlap(spans: Sequence[tuple[Any, ...]]) -> _Hit:
  """Returns where a ray is first inside all spans, and that one's cosine."""
  (enters, leaves, facing), *others = spans
  for other_enters, other_leaves, other_facing in others:
    facing = jnp.where(other_enters > enters, other_facing, facing)
    enters = jnp.maximum(enters, other_enters)
    leaves = jnp.minimum(leaves, other_leaves)
  return jnp.where(enters <= leaves, enters, jnp.nan), facing


def _along(origin: _Vector, ray: _Vector, depth: Any) -> _Vector:
  return [start + depth * step for start, step in zip(origin, ray, strict=True)]


def _dot(first: _Vector, second: _Vector) -> Any:
  return sum(a * b for a, b in zip(first, second, strict=True))


_SURFACES: Mapping[int, Callable[..., _Hit]] = {
  int(mujoco.mjtGeom.mjGEOM_PLANE): _plane,
  int(mujoco.mjtGeom.mjGEOM_SPHERE): _sphere,
  int(mujoco.mjtGeom.mjGEOM_CAPSULE): _capsule,
  int(mujoco.mjtGeom.mjGEOM_CYLINDER): _cylinder,
  int(mujoco.mjtGeom.mjGEOM_BOX): _box,
}
