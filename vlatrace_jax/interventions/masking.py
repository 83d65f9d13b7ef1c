"""Visual masks such as `target_black`, by the rules of the authors' toolkit."""

from collections.abc import Callable
import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax.interventions import base

REGIONS = ("target", "gripper", "robot", "arm", "background")
FILLS = ("background", "black", "mosaic")
NAMES = tuple(f"{region}_{fill}" for region in REGIONS for fill in FILLS)
OF_THE_PAPER = tuple(name for name in NAMES if name != "background_background")

_RING_PIXELS = 8
_BLOCK_PIXELS = 8


@dataclasses.dataclass(frozen=True)
class VisualMask(base.Intervention):
  """Hides a region of every camera's image.

  Attributes:
    region: One of `REGIONS`.
    fill: One of `FILLS`.
  """

  kind = "mask"
  syntax = NAMES
  once_per_condition = True

  region: str
  fill: str

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    if term not in NAMES:
      return None
    region, fill = term.split("_")
    return cls(region, fill)

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return frozenset({base.Need.INSTANCE_MASKS})

  def identity(self) -> str:
    """See `Intervention`."""
    return f"{self.region}_{self.fill}"

  def on_frame(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """See `Intervention`."""
    cameras = list(frame.images)
    hide, arguments = self.on_device(scene)
    with devices.on_host():
      images = np.asarray(hide(frame.stacked(cameras), scene.masks, arguments))
    return frame.replace(images=dict(zip(cameras, images, strict=True)))

  def on_device(self, scene: base.Scene) -> base.DeviceEdit:
    """Returns the mask as arrays, so that one program serves all masks."""
    hidden = _hidden_instances(self.region, scene.instances, scene.targets)
    if not hidden.any():
      raise errors.UserError(
        f"{self.identity()} would hide nothing. Among 'instances', name the "
        "robot's parts arm, mount and gripper, and the rest background."
      )
    return base.DeviceEdit(_hide, (hidden, np.int32(FILLS.index(self.fill))))


@functools.lru_cache(maxsize=1024)
def _hidden_instances(
  region: str, instances: tuple[str, ...], targets: tuple[str, ...]
) -> np.ndarray:
  names = targets if region == "target" else env.INSTANCES_OF_REGION[region]
  return np.isin(instances, list(names))


@jax.jit
def _hide(images: Any, instance_masks: Any, arguments: Any) -> jax.Array:
  """Fills the hidden instances in `[cameras, height, width, 3]`."""
  hidden_instances, fill_index = arguments
  masks = jnp.asarray(hidden_instances)[instance_masks]
  fills: list[Callable] = [_fill_background, _fill_black, _fill_mosaic]
  return jax.lax.switch(fill_index, list(map(jax.vmap, fills)), images, masks)


def _fill_black(image: jax.Array, mask: jax.Array) -> jax.Array:
  """Blacks out a mask, `[height, width]`, in RGB bytes."""
  return jnp.where(mask[..., None], jnp.zeros_like(image), image)


def _fill_background(image: jax.Array, mask: jax.Array) -> jax.Array:
  """Fills a mask with the mean colour of a ring around it, or else with 0."""
  grown, span = mask, 2 * _RING_PIXELS + 1
  for window in [(span, 1), (1, span)]:
    grown = jax.lax.reduce_window(
      grown, False, jax.lax.bitwise_or, window, (1, 1), "SAME"
    )
  ring = (grown & ~mask)[..., None]
  total = (image.astype(jnp.int32) * ring).sum((0, 1))
  colour = _mean(total, jnp.maximum(ring.sum(), 1))
  return jnp.where(mask[..., None], colour, image)


def _fill_mosaic(image: jax.Array, mask: jax.Array) -> jax.Array:
  """Gives each masked pixel the mean colour of its whole block."""
  height, width = mask.shape
  side = _BLOCK_PIXELS

  def block_sums(values: jax.Array) -> jax.Array:
    padded = jnp.pad(values, [(0, -height % side), (0, -width % side), (0, 0)])
    return padded.reshape(len(padded) // side, side, -1, side, 3).sum((1, 3))

  pixels = image.astype(jnp.int32)
  means = _mean(block_sums(pixels), block_sums(jnp.ones_like(pixels)))
  blocks = means.repeat(side, 0).repeat(side, 1)[:height, :width]
  return jnp.where(mask[..., None], blocks, image)


def _mean(total: jax.Array, count: jax.Array) -> jax.Array:
  """Divides in integers, and rounds a half to even as NumPy does."""
  whole, rest = jnp.divmod(total, count)
  return (whole + (2 * rest + whole % 2 > count)).astype(jnp.uint8)
