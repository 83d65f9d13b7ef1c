"""What a render pool and its worker processes say to each other."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Stage:
  """A scene to draw.

  Attributes:
    xml: Its MJCF. Group 0 holds collision shapes, which are not drawn.
    size: The side of a picture, in pixels.
    placed_bodies: The static bodies whose pose differs between shots.
    switched_sites: The sites that a shot can show or hide.
    mask_values: Mask values by body name. Other bodies get 0.
  """

  xml: str
  size: int
  placed_bodies: tuple[str, ...] = ()
  switched_sites: tuple[str, ...] = ()
  mask_values: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Shot:
  """One picture of a stage.

  Attributes:
    camera: The camera's name in the model.
    qpos: Joint positions.
    body_pos: Positions of the placed bodies, `[bodies, 3]`.
    body_quat: Their orientations, `[bodies, 4]`.
    sites_shown: Which of the switched sites are visible.
    mask: Whether to draw an instance mask too.
    paint: A plain RGB colour for the geoms of some mask values.
    series: A number shared by shots that look alike, such as one episode's. It
      saves time and never changes a picture. By default it is the shot's place
      in its batch.
  """

  camera: str
  qpos: np.ndarray
  body_pos: np.ndarray
  body_quat: np.ndarray
  sites_shown: np.ndarray
  mask: bool = False
  paint: dict[int, tuple[float, ...]] = dataclasses.field(default_factory=dict)
  series: int | None = None


@dataclasses.dataclass(frozen=True)
class Picture:
  """A drawn shot, bottom row first as OpenGL gives it.

  Attributes:
    rgb: Bytes, `[size, size, 3]`.
    mask: Bytes, `[size, size]`, if the shot asked for them.
    seconds: How long it took.
  """

  rgb: np.ndarray
  mask: np.ndarray | None
  seconds: float
