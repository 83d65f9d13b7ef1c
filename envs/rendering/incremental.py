"""Makes an image from an earlier one, by drawing only where it may differ.

A pixel depends on nothing but the geoms that reach it, so the result is the
same whichever image came before.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from vlatrace_jax.envs.rendering import views


class SceneState(NamedTuple):
  """All that decides an image.

  Attributes:
    setting: What affects every pixel, such as the camera and the lights.
    states: Each geom's pose and material, `[geoms, numbers]`.
    outlines: The rows and columns that each may cover.
    mirror: The geom in which any other may show, if there is one.
  """

  setting: Hashable
  states: np.ndarray
  outlines: list[tuple[slice, slice]]
  mirror: int | None


class ImageCache:
  """Keeps the last image of each series."""

  def __init__(self) -> None:
    self._last: dict[Hashable, tuple[SceneState, np.ndarray]] = {}

  def redraw(
    self,
    series: Hashable,
    state: SceneState,
    view: views.View,
    draw: Callable[[views.View], np.ndarray],
  ) -> np.ndarray:
    """Returns RGBA bytes, which stay valid until the series' next image.

    Args:
      series: Which earlier image to start from.
      state: What this one shows.
      view: The camera, with every pixel wanted.
      draw: Returns an image that is right in a view's wanted pixels.
    """
    earlier, pixels = self._last.get(series, (None, np.empty(0)))
    if earlier is None or earlier.setting != state.setting:
      pixels = draw(view)
    elif (stale := _stale(earlier, state, len(pixels))).any():
      fresh = draw(view._replace(wanted=stale)).view(np.uint32)
      np.copyto(pixels.view(np.uint32), fresh, where=stale[..., None])
    self._last[series] = state, pixels
    return pixels


def _stale(earlier: SceneState, state: SceneState, size: int) -> np.ndarray:
  differs = (state.states != earlier.states).any(axis=1)
  if state.mirror is not None:
    differs[state.mirror] = differs.any()
  stale = np.zeros((size, size), bool)
  for geom in np.flatnonzero(differs):
    stale[earlier.outlines[geom]] = stale[state.outlines[geom]] = True
  return stale
