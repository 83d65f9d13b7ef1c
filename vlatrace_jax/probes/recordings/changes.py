"""Interventions that need a recording: they change what a frame shows."""

from collections.abc import Mapping
import dataclasses
from typing import Any

import numpy as np

from vlatrace_jax import observations
from vlatrace_jax.interventions import base

# The occluder covers one cell of a square grid with this many cells a side.
OCCLUDER_GRID = 6


@dataclasses.dataclass(frozen=True)
class BlackCamera(base.Intervention):
  """Makes one camera's image black."""

  camera: str

  def identity(self) -> str:
    """See `Intervention`."""
    return self.camera

  def on_frame(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """See `Intervention`."""
    black = np.zeros_like(frame.images[self.camera])
    return frame.replace(images={**frame.images, self.camera: black})


@dataclasses.dataclass(frozen=True)
class Occluder(base.Intervention):
  """Paints one cell of an image in the image's mean colour."""

  camera: str
  row: int
  column: int

  def identity(self) -> list[Any]:
    """See `Intervention`."""
    return [self.camera, self.row, self.column, OCCLUDER_GRID]

  def on_frame(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """See `Intervention`."""
    image = np.array(frame.images[self.camera])
    rows, columns = occluder_edges(image.shape)
    top, bottom = rows[self.row : self.row + 2]
    left, right = columns[self.column : self.column + 2]
    image[top:bottom, left:right] = image.mean(axis=(0, 1)).round()
    return frame.replace(images={**frame.images, self.camera: image})


def occluder_edges(shape: tuple[int, ...]) -> np.ndarray:
  """Returns the grid's lines in an image: rows, then columns, in pixels."""
  return np.linspace(0, shape[:2], OCCLUDER_GRID + 1).T.round().astype(int)


@dataclasses.dataclass(frozen=True)
class Swap(base.Intervention):
  """Takes some inputs from another frame, so that they still look real.

  Attributes:
    donors: That frame, by the episode and step of the one that it replaces.
    cameras: The images to take.
    state: Whether to take the state.
    instruction: Whether to take the instruction.
  """

  donors: Mapping[tuple[Any, Any], observations.Frame]
  cameras: tuple[str, ...] = ()
  state: bool = False
  instruction: bool = False

  def identity(self) -> list[Any]:
    """See `Intervention`. A folder's frames never change, so places will do."""
    places = [(donor.episode, donor.step) for donor in self.donors.values()]
    return [places, self.cameras, self.state, self.instruction]

  def on_frame(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """See `Intervention`."""
    donor = self.donors[frame.episode, frame.step]
    images = {camera: donor.images[camera] for camera in self.cameras}
    return frame.replace(
      images={**frame.images, **images},
      state=(donor if self.state else frame).state,
      instruction=(donor if self.instruction else frame).instruction,
    )


@dataclasses.dataclass(frozen=True)
class NewInstruction(base.Intervention):
  """Replaces each recorded instruction that `texts` has with its own text."""

  texts: Mapping[str, str]

  def identity(self) -> dict[str, str]:
    """See `Intervention`."""
    return dict(self.texts)

  def on_instruction(self, instruction: str | None) -> str | None:
    """See `Intervention`."""
    return self.texts.get(instruction or "", instruction)
