"""How OpenVLA's evaluations prepare images, without TensorFlow or OpenCV."""

import functools
import io

import numpy as np
from PIL import Image

CROPPED_SIDE = np.sqrt(0.9)


def through_jpeg(image: np.ndarray) -> np.ndarray:
  """Adds the artefacts that the training data was stored with."""
  file = io.BytesIO()
  Image.fromarray(image).save(file, "JPEG", quality=95, subsampling="4:2:0")
  return np.asarray(Image.open(file))


def resize(image: np.ndarray, size: int) -> np.ndarray:
  """Resizes in floating point: on bytes, Pillow is up to 5 levels off."""
  channels = [
    Image.fromarray(channel).resize((size, size), Image.Resampling.LANCZOS)
    for channel in np.moveaxis(image.astype(np.float32), -1, 0)
  ]
  stacked = np.stack([np.asarray(plane) for plane in channels], axis=-1)
  return stacked.round().clip(0, 255).astype(np.uint8)


def resize_by_area(image: np.ndarray, size: int) -> np.ndarray:
  """Averages over each new pixel's area, as SimplerEnv does with INTER_AREA."""
  rows, columns = (_area_weights(side, size) for side in image.shape[:2])
  channels = np.moveaxis(image.astype(np.float32), -1, 0)
  resized = np.moveaxis(rows @ channels @ columns.T, 0, -1)
  return resized.round().astype(np.uint8)


def crop(image: np.ndarray) -> np.ndarray:
  """Enlarges the middle 90% of the area, as `tf.image.crop_and_resize` does."""
  size, side = len(image), CROPPED_SIDE
  positions = (size - 1) * (1 - side) / 2 + np.arange(size) * side
  before, fraction = positions.astype(int), (positions % 1).astype(np.float32)
  x = image.astype(np.float32) / 255
  # Each row is kept flat: NumPy is slow along an axis of three channels.
  for axis, shares in [(1, fraction.repeat(3)), (0, fraction[:, None])]:
    low, high = (x.take(before + i, axis).reshape(size, -1) for i in range(2))
    x = (low + (high - low) * shares).reshape(image.shape)
  # TensorFlow converts back to bytes like this, rather than by rounding.
  return (x * 255.5).astype(np.uint8)


@functools.lru_cache(maxsize=8)
def _area_weights(old: int, new: int) -> np.ndarray:
  """Returns how much of each new pixel each old one covers, `[new, old]`."""
  edges = np.linspace(0, old, new + 1)
  covered = np.clip(edges[:, None] - np.arange(old), 0, 1)
  return (np.diff(covered, axis=0) * new / old).astype(np.float32)
