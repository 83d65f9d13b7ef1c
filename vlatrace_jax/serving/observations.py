"""Reads a client's images and instance masks.

Clients turn their images as policies are trained on them, and their masks
alike. Nothing here flips either.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.serving import wire

_MOST_INSTANCES = 256


class Segmentation(NamedTuple):
  """What a client says of its images' pixels.

  Attributes:
    masks: Indices into `instances`, `[cameras, height, width]`.
    instances: What each value stands for.
    targets: The instances that the task is about.
    subgoals: Those of its first subgoal and of its last.
  """

  masks: np.ndarray
  instances: tuple[str, ...]
  targets: tuple[str, ...]
  subgoals: Sequence[Sequence[str]]

  @property
  def scene(self) -> base.Scene:
    """What interventions take of it."""
    return base.Scene(
      instances=self.instances, targets=self.targets, masks=self.masks
    )


def images(source: wire.Fields, keys: Sequence[str]) -> np.ndarray:
  """Returns RGB bytes, `[cameras, height, width, 3]`."""
  found = [_as_rgb_bytes(key, source.array(key)) for key in keys]
  if len({image.shape for image in found}) > 1:
    sizes = " and ".join(str(image.shape[:2]) for image in found)
    raise errors.UserError(
      f"The cameras' images are {sizes} pixels. Resize them to one size."
    )
  return np.stack(found)


def segmentation(
  message: wire.Fields, keys: Sequence[str], images: np.ndarray
) -> Segmentation:
  """Reads the masks that go with some images."""
  if "masks" not in message:
    raise errors.UserError(
      "Visual masks and localization need instance masks, and this client "
      "sends none. Add them as docs/serving.md shows, or leave those probes "
      "out."
    )
  instances = message.texts("instances")
  if not len(set(instances)) == len(instances) <= _MOST_INSTANCES:
    raise errors.UserError(
      f"'instances' must be at most {_MOST_INSTANCES} different names."
    )
  masks = [message.inner("masks").array(key) for key in keys]
  for key, mask in zip(keys, masks, strict=True):
    if mask.dtype.kind not in "iu" or mask.shape != images.shape[1:3]:
      raise errors.UserError(
        f"The mask of {key} is {mask.dtype}{list(mask.shape)}, and must be "
        f"whole numbers of its image's size, {list(images.shape[1:3])}."
      )
    if mask.min() < 0 or mask.max() >= len(instances):
      raise errors.UserError(
        f"The mask of {key} has values from {mask.min()} to {mask.max()}, and "
        f"'instances' names only {len(instances)}."
      )
  regions = message.inner("regions") if "regions" in message else None
  objects = task_lib.SceneObjects(
    {name: name for name in instances} | _names(message, "kinds"),
    {name: regions.text(name) or None for name in regions.names()}
    if regions
    else {},
    message.rows("settled") if "settled" in message else (),
  )
  targets = objects.instances(message.texts("targets"))
  if not targets or set(targets) - set(instances):
    raise errors.UserError("'targets' must name one or more of 'instances'.")
  subgoals = [targets, targets]
  if "goal" in message:
    subgoals = objects.phases(message.rows("goal"))
  return Segmentation(
    np.stack(masks).astype(np.uint8), instances, targets, subgoals
  )


def _names(message: wire.Fields, key: str) -> dict[str, str]:
  names = message.inner(key).names() if key in message else []
  return {name: message.inner(key).text(name) for name in names}


def _as_rgb_bytes(key: str, image: np.ndarray) -> np.ndarray:
  # openpi's own server takes floats, and channels first, too.
  if image.dtype.kind == "f" and ((image >= 0) & (image <= 1)).all():
    image = (255 * image).astype(np.uint8)
  if image.ndim == 3 and len(image) == 3:
    image = np.moveaxis(image, 0, -1)
  sides = range(wire.SMALLEST_SIDE, wire.LARGEST_SIDE + 1)
  if (
    image.dtype != np.uint8
    or image.shape[2:] != (3,)
    or not all(side in sides for side in image.shape[:2])
  ):
    raise errors.UserError(
      f"{key!r} is {image.dtype}{list(image.shape)}, and must be "
      f"uint8[height, width, 3], of {sides[0]} to {sides[-1]} pixels a side."
    )
  return image
