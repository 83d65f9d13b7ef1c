"""Hides a region of a picture, by the rules of the authors' toolkit."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices

REGIONS = ("target", "gripper", "robot", "arm", "background")
FILLS = ("background", "black", "mosaic")
NAMES = tuple(f"{region}_{fill}" for region in REGIONS for fill in FILLS)
OF_THE_PAPER = tuple(it for it in NAMES if it != "background_background")

_RING, _BLOCK = 8, 8  # Pixels.
_PARTS = {
  "gripper": ("gripper",),
  "arm": ("arm", "mount"),
  "robot": ("arm", "mount", "gripper"),
  "background": ("background",),
}


class VisualMask(NamedTuple):
  """A visual mask as arrays, so that a batch can mix them.

  Attributes:
    hidden: Whether each of a world's instances is hidden.
    fill: An index into `FILLS`.
  """

  hidden: Any
  fill: Any


def members(
  region: str, instances: Sequence[str], targets: Collection[str] = ()
) -> np.ndarray:
  """Returns whether each instance belongs to one of `REGIONS`."""
  return np.isin(instances, list(_PARTS.get(region, targets)))


def cover(
  name: str | None, instances: Sequence[str], targets: Collection[str] = ()
) -> VisualMask:
  """Returns the mask that one of `NAMES` stands for. None hides nothing."""
  if name is None:
    return VisualMask(np.zeros(len(instances), bool), np.int32(0))
  region, fill = name.split("_")
  return VisualMask(
    members(region, instances, targets), np.int32(FILLS.index(fill))
  )


def black(image: jax.Array, mask: jax.Array) -> jax.Array:
  """Blacks out a mask, `[height, width]`, in RGB bytes."""
  return jnp.where(mask[..., None], jnp.zeros_like(image), image)


def background(image: jax.Array, mask: jax.Array) -> jax.Array:
  """Fills a mask with the mean colour of a ring around it, or else with 0."""
  grown = mask
  for window in [(2 * _RING + 1, 1), (1, 2 * _RING + 1)]:
    grown = jax.lax.reduce_window(
      grown, False, jax.lax.bitwise_or, window, (1, 1), "SAME"
    )
  ring = (grown & ~mask)[..., None]
  total = (image.astype(jnp.int32) * ring).sum((0, 1))
  colour = _mean(total, jnp.maximum(ring.sum(), 1))
  return jnp.where(mask[..., None], colour, image)


def mosaic(image: jax.Array, mask: jax.Array) -> jax.Array:
  """Gives each masked pixel the mean colour of its whole block."""
  height, width = mask.shape

  def block_sums(x: jax.Array) -> jax.Array:
    x = jnp.pad(x, [(0, -height % _BLOCK), (0, -width % _BLOCK), (0, 0)])
    return x.reshape(len(x) // _BLOCK, _BLOCK, -1, _BLOCK, 3).sum((1, 3))

  pixels = image.astype(jnp.int32)
  means = _mean(block_sums(pixels), block_sums(jnp.ones_like(pixels)))
  blocks = means.repeat(_BLOCK, 0).repeat(_BLOCK, 1)[:height, :width]
  return jnp.where(mask[..., None], blocks, image)


def apply(images: Any, instances: Any, chosen: VisualMask) -> np.ndarray:
  """Masks one slot's cameras, given what `env.Observation` holds of it."""
  with devices.on_host():
    return np.asarray(_apply(images, instances, chosen))


@jax.jit
def _apply(images: Any, instances: Any, chosen: VisualMask) -> jax.Array:
  masks = jnp.asarray(chosen.hidden)[instances]
  fills = [jax.vmap(it) for it in (background, black, mosaic)]
  return jax.lax.switch(chosen.fill, fills, images, masks)


@jax.jit
def apply_to_all(images: Any, instances: Any, chosen: VisualMask) -> jax.Array:
  """Does the same for a batch of slots, on the device."""
  if jax.default_backend() == "cpu":  # A loop computes only the fill in use.
    return jax.lax.map(lambda row: _apply(*row), (images, instances, chosen))
  return jax.vmap(_apply)(images, instances, chosen)


def _mean(total: jax.Array, count: jax.Array) -> jax.Array:
  """Divides in integers, and rounds a half to even as NumPy does."""
  whole, rest = jnp.divmod(total, count)
  return (whole + (2 * rest + whole % 2 > count)).astype(jnp.uint8)
