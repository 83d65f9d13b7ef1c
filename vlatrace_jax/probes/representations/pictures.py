"""Reads a user's image file as it looks in a viewer."""

import pathlib

import numpy as np
from PIL import Image
from PIL import ImageOps

from vlatrace_jax import errors


def read(file: pathlib.Path) -> np.ndarray:
  """Returns upright RGB bytes. What is transparent becomes white."""
  try:
    with Image.open(file) as image:
      colours = _in_8_bits(ImageOps.exif_transpose(image))
  except (OSError, ValueError, Image.DecompressionBombError) as error:
    problem = f"cannot be read ({error})" if file.exists() else "is missing"
    raise errors.UserError(
      f"The image {file} {problem}. Restore it, or name the images' folder as "
      f"{errors.option('image_dir')}."
    ) from None
  white = Image.new("RGBA", colours.size, "white")
  pixels = np.asarray(Image.alpha_composite(white, colours).convert("RGB"))
  if pixels.min() == 255 and np.ptp(np.asarray(colours)[..., 3]):
    raise errors.UserError(
      f"The image {file} is a white shape on a transparent ground, which is "
      "read as white too. Save it with a background."
    )
  return pixels


def _in_8_bits(image: Image.Image) -> Image.Image:
  """Returns RGBA. Pillow alone would clip 16-bit grey at 255."""
  if image.mode.startswith("I;16"):
    grey = np.asarray(image)
    alpha = 255 * (grey != image.info.get("transparency", -1))
    channels = np.stack([np.rint(grey / 257), alpha], axis=-1)
    image = Image.fromarray(channels.astype(np.uint8))
  elif image.mode in ("I", "F"):
    raise ValueError("its 32-bit values have no fixed range; use 8 or 16 bits")
  return image.convert("RGBA")
