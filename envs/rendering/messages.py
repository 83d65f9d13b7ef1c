"""What a render pool and its worker processes say to each other."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class VisualScene:
  """A scene to draw.

  Attributes:
    xml: Its MJCF. Group 0 holds collision shapes, which are not drawn.
    size: The side of an image, in pixels.
    placed_bodies: The static bodies whose pose differs between requests.
    switched_sites: The sites that a request can show or hide.
    mask_values: Mask values by body name. Other bodies get 0.
  """

  xml: str
  size: int
  placed_bodies: tuple[str, ...] = ()
  switched_sites: tuple[str, ...] = ()
  mask_values: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Request:
  """One image to draw.

  Attributes:
    camera: The camera's name in the model.
    qpos: Joint positions.
    body_pos: Positions of the placed bodies, `[bodies, 3]`.
    body_quat: Their orientations, `[bodies, 4]`.
    sites_shown: Which of the switched sites are visible.
    mask: Whether to draw an instance mask too.
    colours: A plain RGB colour for the geoms of some mask values.
    series: A number shared by images that look alike, such as one episode's. It
      saves time and never changes an image. By default it is the request's
      place in its batch.
  """

  camera: str
  qpos: np.ndarray
  body_pos: np.ndarray
  body_quat: np.ndarray
  sites_shown: np.ndarray
  mask: bool = False
  colours: dict[int, tuple[float, ...]] = dataclasses.field(
    default_factory=dict
  )
  series: int | None = None


@dataclasses.dataclass(frozen=True)
class Rendered:
  """A drawn image, bottom row first as OpenGL gives it.

  Attributes:
    rgb: Bytes, `[size, size, 3]`.
    mask: Bytes, `[size, size]`, if the request asked for them.
    seconds: How long it took.
  """

  rgb: np.ndarray
  mask: np.ndarray | None
  seconds: float
