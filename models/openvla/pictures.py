"""OpenVLA's evaluation pipeline for pictures, without TensorFlow."""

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
  stacked = np.stack([np.asarray(it) for it in channels], axis=-1)
  return stacked.round().clip(0, 255).astype(np.uint8)


def crop(image: np.ndarray) -> np.ndarray:
  """Enlarges the middle 90% of the area, as `tf.image.crop_and_resize` does."""
  size, side = len(image), CROPPED_SIDE
  places = (size - 1) * (1 - side) / 2 + np.arange(size) * side
  before, share = places.astype(int), (places % 1).astype(np.float32)
  x = image.astype(np.float32) / 255
  x = x[:, before] + (x[:, before + 1] - x[:, before]) * share[:, None]
  x = x[before] + (x[before + 1] - x[before]) * share[:, None, None]
  # TensorFlow's way back to bytes, which is not rounding.
  return (x * 255.5).astype(np.uint8)
