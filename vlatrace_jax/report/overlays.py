"""Draws a value for each patch over an image."""

import matplotlib
import numpy as np

COLOUR_MAP = "inferno"


def spread(
  values: np.ndarray, edges: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
  """Gives each pixel its patch's value, and NaN where the model saw none."""
  grid = edges.shape[-1] - 1
  framed = np.pad(values.reshape(grid, grid) * 1.0, 1, constant_values=np.nan)
  rows, columns = (
    np.searchsorted(line, np.arange(size) + 0.5)
    for line, size in zip(edges, shape, strict=False)
  )
  return framed[np.ix_(rows, columns)]


def overlay(
  image: np.ndarray, heat: np.ndarray, edges: np.ndarray
) -> np.ndarray:
  """Tints an image by its patches' values, from 0 to 1."""
  heat = spread(heat, edges, image.shape)
  tint = matplotlib.colormaps[COLOUR_MAP](heat, bytes=True)[..., :3]
  opacity = np.nan_to_num(0.2 + 0.55 * heat, nan=0.8)[..., None]
  dimmed = 0.35 * (image + image.mean(axis=-1, keepdims=True))
  return ((1 - opacity) * dimmed + opacity * tint).astype(np.uint8)
