"""LIBERO-Plus's five kinds of sensor noise, which follow ImageNet-C's.

Each draws its random numbers in the original's order, so that the two can be
compared pixel by pixel. Bytes are truncated, not rounded, as there.
"""

import numpy as np
from scipy import ndimage

# The parameters at the severities 1 to 10.
_MOTION_RADII = (5, 8, 10, 12, 15, 18, 20, 25, 30, 35)
_MOTION_SIGMAS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 20)
_ZOOM_ENDS = (1.11, 1.16, 1.21, 1.26, 1.31, 1.36, 1.41, 1.46, 1.51, 1.56)
_ZOOM_STEPS = (0.01, 0.01, 0.02, 0.02, 0.03, 0.01, 0.01, 0.02, 0.02, 0.03)
_FOG_DECAYS = (3, 2.8, 2.5, 2.2, 2, 1.8, 1.6, 1.5, 1.4, 1.3)
_GLASS_SIGMAS = (0.5, 0.7, 0.9, 1, 1.1, 1.3, 1.5, 1.8, 2.2, 2.5)
_GLASS_PASSES = (3, 3, 3, 2, 2, 2, 2, 2, 1, 1)

_Rng = np.random.RandomState


def apply(image: np.ndarray, number: int, rng: _Rng) -> np.ndarray:
  """Corrupts an image.

  Args:
    image: RGB bytes, `[256, 256, 3]`, bottom row first.
    number: From 1 to 50: ten severities of each kind in turn.
    rng: Draws what is random.

  Returns:
    Bytes of the same shape.
  """
  kind, level = divmod(number - 1, 10)
  corrupt = (_motion_blur, _gaussian_blur, _zoom_blur, _fog, _glass)[kind]
  return (corrupt(image / 255, level, rng).clip(0, 1) * 255).astype(np.uint8)


def _smooth(image: np.ndarray, sigma: float) -> np.ndarray:
  return ndimage.gaussian_filter(image, (sigma, sigma, 0), mode="nearest")


def _motion_blur(image: np.ndarray, level: int, rng: _Rng) -> np.ndarray:
  """ImageMagick's: half a Gaussian along a line, with the edges repeated."""
  angle, size = np.radians(rng.uniform(-45, 45)), len(image)
  steps = np.arange(2 * _MOTION_RADII[level] + 1)
  weights = np.exp(-0.5 * (steps / _MOTION_SIGMAS[level]) ** 2)
  offsets = np.ceil(np.outer(steps, [np.sin(angle), np.cos(angle)]) - 0.5)
  margin = len(steps)
  padded = np.pad(image, [(margin, margin), (margin, margin), (0, 0)], "edge")
  blurred = np.zeros_like(image)
  for weight, (top, left) in zip(
    weights / weights.sum(), margin + offsets.astype(int), strict=True
  ):
    blurred += weight * padded[top : top + size, left : left + size]
  return blurred + 0.5 / 255  # ImageMagick rounds.


def _gaussian_blur(image: np.ndarray, level: int, rng: _Rng) -> np.ndarray:
  return _smooth(image, level + 1)


def _zoom_blur(image: np.ndarray, level: int, rng: _Rng) -> np.ndarray:
  """Averages the image with bilinear zooms of its middle."""
  size, image = len(image), image.astype(np.float32)
  zooms = np.arange(1, _ZOOM_ENDS[level], _ZOOM_STEPS[level])
  total = image.copy()
  for zoom in zooms:
    cropped = int(np.ceil(size / zoom))
    zoomed = round(cropped * zoom)
    places = np.linspace(0, cropped - 1, zoomed)[(zoomed - size) // 2 :][:size]
    places += (size - cropped) // 2
    below = np.minimum(places.astype(int), size - 2)
    share = (places - below).astype(np.float32)[:, None]
    rows = image[below] + share[..., None] * (image[below + 1] - image[below])
    total += rows[:, below] + share * (rows[:, below + 1] - rows[:, below])
  return total / (len(zooms) + 1)


def _fog(image: np.ndarray, level: int, rng: _Rng) -> np.ndarray:
  thickness, brightest = 0.5 * (level + 1), image.max()
  cloud = _diamond_square(len(image), _FOG_DECAYS[level], rng)[..., None]
  return (image + thickness * cloud) * brightest / (brightest + thickness)


def _diamond_square(size: int, decay: float, rng: _Rng) -> np.ndarray:
  """Returns a fractal map from 0 to 1, by doubling a grid that wraps around."""

  def midpoints(sums: np.ndarray, roughness: float) -> np.ndarray:
    return sums / 4 + roughness * rng.uniform(-1, 1, sums.shape)

  grid, roughness = np.zeros((1, 1)), 1.0
  while len(grid) < size:
    down, across = (grid + np.roll(grid, -1, axis) for axis in (0, 1))
    centres = midpoints(down + np.roll(down, -1, 1), roughness)
    finer = np.empty((2 * len(grid),) * 2)
    finer[::2, ::2], finer[1::2, 1::2] = grid, centres
    above, beside = (centres + np.roll(centres, 1, axis) for axis in (0, 1))
    finer[::2, 1::2] = midpoints(across + above, roughness)
    finer[1::2, ::2] = midpoints(down + beside, roughness)
    grid, roughness = finer, roughness / decay**2
  return (grid - grid.min()) / np.ptp(grid)


def _glass(image: np.ndarray, level: int, rng: _Rng) -> np.ndarray:
  """Blurs, has each pixel take a neighbour's colour, and blurs again.

  The original means to swap the two, but copies one. It goes backwards through
  the image, so a pixel may take a colour that has itself been taken.

  Args:
    image: From 0 to 1.
    level: The severity, from 0.
    rng: Draws the neighbours.

  Returns:
    The new image.
  """
  size, reach, sigma = len(image), level // 2 + 1, _GLASS_SIGMAS[level]
  pixels = np.uint8(_smooth(image, sigma) * 255).reshape(size * size, 3)
  inner = np.arange(size - reach, reach, -1)
  visited = (inner[:, None] * size + inner).ravel()
  for _ in range(_GLASS_PASSES[level]):
    offsets = rng.randint(-reach, reach, (len(visited), 2))
    source = np.arange(size * size)
    source[visited] += offsets @ [1, size]
    # Follow each chain of pixels that were visited earlier to its end.
    chain = np.maximum(source, np.arange(size * size))
    while (chain != chain[chain]).any():
      chain = chain[chain]
    pixels = pixels[source[chain]]
  return _smooth(pixels.reshape(image.shape) / 255, sigma)
