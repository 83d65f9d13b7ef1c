"""What a render pool and its worker processes say to each other."""

from collections.abc import Mapping
import dataclasses

import numpy as np

# A position, and an orientation as wxyz.
Pose = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class VisualScene:
  """A scene to draw.

  Attributes:
    xml: Its MJCF. Group 0 holds collision shapes, which are not drawn.
    size: The side of an image, in pixels.
    placed_bodies: The static bodies whose pose differs between requests.
    switched_sites: The sites that a request can show or hide.
    mask_values: Mask values by body name. Other bodies get 0.
    optional_bodies: Static bodies that are drawn only where a `Look` says.
    surfaces: Groups of materials that a `Look` can tint, by a name for each.
  """

  xml: str
  size: int
  placed_bodies: tuple[str, ...] = ()
  switched_sites: tuple[str, ...] = ()
  mask_values: dict[str, int] = dataclasses.field(default_factory=dict)
  optional_bodies: tuple[str, ...] = ()
  surfaces: Mapping[str, tuple[str, ...]] = dataclasses.field(
    default_factory=dict
  )


@dataclasses.dataclass(frozen=True, eq=False)
class Look:
  """How an image departs from the scene's file. By default in nothing.

  Attributes:
    camera_poses: Those of fixed cameras that are moved, by name.
    light_gain: What every light's red, green and blue are multiplied by.
    light_turn: A rotation of the lights about the origin, `[3, 3]`.
    tints: What some surfaces' red, green and blue are multiplied by.
    shown_bodies: The poses of the optional bodies that are drawn, by name.
  """

  camera_poses: Mapping[str, Pose] = dataclasses.field(default_factory=dict)
  light_gain: np.ndarray | None = None
  light_turn: np.ndarray | None = None
  tints: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
  shown_bodies: Mapping[str, Pose] = dataclasses.field(default_factory=dict)


USUAL_LOOK = Look()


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
    look: What else differs from the scene's file. Only OpenGL draws it.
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
  look: Look = USUAL_LOOK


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
