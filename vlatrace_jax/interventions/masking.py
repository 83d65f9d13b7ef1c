"""Visual masks such as `target_black`, by the rules of the authors' toolkit."""

from collections.abc import Callable
import dataclasses
import re
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import regions

REGIONS = ("target", "gripper", "robot", "arm", "background")
FILLS = ("background", "black", "mosaic")
NAMES = tuple(f"{region}_{fill}" for region in REGIONS for fill in FILLS)
OF_THE_PAPER = tuple(name for name in NAMES if name != "background_background")

_OF_AN_OBJECT = re.compile(r"mask=(?P<region>[\w.-]+)(?::fill=(?P<fill>.*))?")
_RING_PIXELS = 8
_BLOCK_PIXELS = 8


@dataclasses.dataclass(frozen=True)
class VisualMask(base.Intervention):
  """Hides a region of every camera's image.

  Attributes:
    region: One of `REGIONS`, or another name that `regions` knows.
    fill: One of `FILLS`.
  """

  kind = "mask"
  syntax = (*NAMES, "mask=OBJECT:fill=FILL")
  once_per_condition = True

  region: str
  fill: str

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    if term in NAMES:
      region, fill = term.split("_")
      return cls(region, fill)
    if not (match := _OF_AN_OBJECT.fullmatch(term)):
      return None
    fill = "black" if match["fill"] is None else match["fill"]
    if fill not in FILLS:
      raise errors.unknown("fill", fill, FILLS)
    return cls(match["region"], fill)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Refuses an object that a task lacks."""
    regions.check(self.region, resources)
    return self

  def control(self) -> base.Intervention | None:
    """See `Intervention`. The background is too large to fit elsewhere."""
    return None if self.region == "background" else MovedMask(self)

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
    return base.DeviceEdit(_hide, (self.hidden(scene), self.fill_index))

  @property
  def fill_index(self) -> np.int32:
    """The place of its fill in `FILLS`."""
    return np.int32(FILLS.index(self.fill))

  def hidden(self, scene: base.Scene) -> np.ndarray:
    """Returns which of a scene's instances it hides."""
    hidden = regions.instances(self.region, scene)
    if not hidden.any():
      raise errors.UserError(
        f"{self.identity()} would hide nothing. Among 'instances', name the "
        "robot's parts arm, mount and gripper, and the rest background."
      )
    return hidden


@dataclasses.dataclass(frozen=True)
class MovedMask(base.Intervention):
  """A mask's control, which hides a region of the same shape elsewhere."""

  kind = "moved_mask"

  mask: VisualMask

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return self.mask.needs

  def identity(self) -> str:
    """See `Intervention`."""
    return self.mask.identity()

  def on_frame(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """See `Intervention`."""
    cameras, rng = list(frame.images), scene.episode_rng()
    original = self.mask.hidden(scene)[scene.masks]
    moved = np.array([_move(region, rng) for region in original], np.uint8)
    arguments = (np.array([False, True]), self.mask.fill_index)
    with devices.on_host():
      images = np.asarray(_hide(frame.stacked(cameras), moved, arguments))
    return frame.replace(images=dict(zip(cameras, images, strict=True)))


def _move(region: np.ndarray, rng: np.random.Generator) -> np.ndarray:
  """Shifts a region, whole, to where it overlaps its old place the least."""
  from scipy import signal  # It takes a second, and few runs need it.

  # Each place's rank is drawn for the whole episode. So the control stays put
  # while it can, and does not flicker where the mask would not.
  ranks, moved = rng.random(region.shape), np.zeros_like(region)
  if not region.any():
    return moved
  rows, columns = np.nonzero(region)
  box = region[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
  overlaps = signal.correlate(1.0 * region, 1.0 * box, "valid", "fft").round()
  ranks = ranks[: overlaps.shape[0], : overlaps.shape[1]]
  top, left = np.unravel_index(np.argmin(overlaps + ranks), overlaps.shape)
  moved[top : top + box.shape[0], left : left + box.shape[1]] = box
  return moved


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
