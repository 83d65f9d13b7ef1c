"""`Frame`: what a policy is given at one moment."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

import numpy as np

from vlatrace_jax import errors


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Frame:
  """One observation: an instruction, each camera's image and the state.

  Images are oriented as `env.Observation` has them, which is how policies are
  trained on them.

  Attributes:
    instruction: The task's text, or None to act without language.
    images: RGB bytes, `[height, width, 3]`, by camera, such as `main`.
    state: The robot's state, `[values]`, or None if none was recorded.
    episode: The number of its episode, if it comes from a source of frames.
    step: Its place in that episode.
    action: The action that was taken, if one was recorded.
  """

  instruction: str | None
  images: Mapping[str, Any]
  state: Any = None
  episode: int | None = None
  step: int | None = None
  action: Any = None

  def __post_init__(self) -> None:
    if not isinstance(self.instruction, str | None):
      raise errors.UserError(
        "A frame's instruction must be a text, not "
        f"{type(self.instruction).__name__}. It is the first argument."
      )
    if not isinstance(self.images, Mapping):
      raise errors.UserError(
        "A frame's images must be a dict by camera, such as "
        f'{{"main": rgb, "wrist": rgb}}, not {type(self.images).__name__}.'
      )

  @classmethod
  def from_stacked(
    cls,
    instruction: str | None,
    cameras: Sequence[str],
    images: Any,
    state: Any = None,
  ) -> "Frame":
    """Makes a frame from images of shape `[cameras, height, width, 3]`."""
    return cls(instruction, dict(zip(cameras, images, strict=True)), state)

  def stacked(self, cameras: Sequence[str]) -> np.ndarray:
    """Returns some cameras' images as `Policy.prepare` takes them."""
    images = [self.image(camera) for camera in cameras]
    if len({image.shape for image in images}) > 1:
      sizes = " and ".join(str(image.shape[:2]) for image in images)
      raise errors.UserError(
        f"The images of {' and '.join(cameras)} are {sizes} pixels. Resize "
        "them to one size."
      )
    return np.stack(images)

  def renamed(self, aliases: Mapping[str, str]) -> "Frame":
    """Returns a copy in which each alias has become the camera it stands for.

    An image that is there under the camera's own name comes first.
    """
    images = dict(self.images)
    for alias, camera in aliases.items():
      if alias in images and camera not in images:
        images[camera] = images.pop(alias)
    return self.replace(images=images)

  def replace(self, **changes: Any) -> "Frame":
    """Returns a copy with some fields changed."""
    return dataclasses.replace(self, **changes)

  def __repr__(self) -> str:
    images = ", ".join(
      f"{camera!r}: {_summary(image)}" for camera, image in self.images.items()
    )
    fields = [repr(self.instruction), f"images={{{images}}}"]
    if self.state is not None:
      fields.append(f"state={_summary(self.state)}")
    if self.episode is not None:
      fields.append(f"episode={self.episode}, step={self.step}")
    if self.action is not None:
      fields.append(f"action={_summary(self.action)}")
    return f"Frame({', '.join(fields)})"

  def image(self, camera: str) -> np.ndarray:
    """Returns one camera's image, or raises if it is missing or not RGB."""
    if camera not in self.images:
      present = ", ".join(map(repr, self.images)) or "none"
      raise errors.UserError(
        f"The policy reads the camera {camera!r}, and the frame has {present}. "
        "Add that image, or use a policy that does not read it."
      )
    image = np.asarray(self.images[camera])
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
      raise errors.UserError(
        f"The image {camera!r} is {_summary(image)}. Convert it to RGB bytes, "
        "uint8[height, width, 3]."
      )
    return image


def _summary(array: Any) -> str:
  """Returns an array's type and shape, such as `uint8[64, 64, 3]`."""
  array = array if hasattr(array, "dtype") else np.asarray(array)
  return f"{array.dtype}{list(array.shape)}"
