"""Makes a picture from an earlier one, by drawing only where it may differ.

A pixel depends on nothing but the geoms that reach it, so the result is the
same whichever picture came before.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from vlatrace_jax.envs.rendering import views


class Subject(NamedTuple):
  """All that decides a picture.

  Attributes:
    setting: What bears on every pixel, such as the camera and the lights.
    states: Each geom's pose and looks, `[geoms, numbers]`.
    outlines: The rows and columns that each may mark.
    mirror: The geom in which any other may show, if there is one.
  """

  setting: Hashable
  states: np.ndarray
  outlines: list[tuple[slice, slice]]
  mirror: int | None


class Album:
  """Keeps the last picture of each series."""

  def __init__(self) -> None:
    self._last: dict[Hashable, tuple[Subject, np.ndarray]] = {}

  def next_picture(
    self,
    series: Hashable,
    subject: Subject,
    view: views.View,
    draw: Callable[[views.View], np.ndarray],
  ) -> np.ndarray:
    """Returns RGBA bytes, which stay valid until the series' next picture.

    Args:
      series: Which earlier picture to start from.
      subject: What this one shows.
      view: The camera, with every pixel wanted.
      draw: Returns a picture that is right in a view's wanted pixels.
    """
    earlier, pixels = self._last.get(series, (None, np.empty(0)))
    if earlier is None or earlier.setting != subject.setting:
      pixels = draw(view)
    elif (stale := _stale(earlier, subject, len(pixels))).any():
      fresh = draw(view._replace(wanted=stale)).view(np.uint32)
      np.copyto(pixels.view(np.uint32), fresh, where=stale[..., None])
    self._last[series] = subject, pixels
    return pixels


def _stale(earlier: Subject, subject: Subject, size: int) -> np.ndarray:
  differs = (subject.states != earlier.states).any(axis=1)
  if subject.mirror is not None:
    differs[subject.mirror] = differs.any()
  stale = np.zeros((size, size), bool)
  for geom in np.flatnonzero(differs):
    stale[earlier.outlines[geom]] = stale[subject.outlines[geom]] = True
  return stale
