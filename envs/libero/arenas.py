"""The dimensions of LIBERO's six rooms, which its files do not hold."""

import dataclasses

Vector = tuple[float, float, float]

_STEEP = (
  0.6380177736282349,
  0.3048497438430786,
  0.30484986305236816,
  0.6380177736282349,
)
_SHALLOW = (
  0.6182166934013367,
  0.3432307541370392,
  0.3432314395904541,
  0.6182177066802979,
)


@dataclasses.dataclass(frozen=True)
class Arena:
  """A room.

  Attributes:
    file: Its scene file, under `assets/scenes` unless the path is absolute.
    surface: The category that task files give to its table or floor.
    floor_texture: The image that replaces the file's own.
    wall_texture: Likewise.
    camera_pos: Where the main camera is.
    camera_quat: Where it looks.
    robot_pos: The arm's base.
    pedestal: Whether the arm stands on a pedestal.
    origin: What the task files' rectangles are measured from.
    region_height: The height of the centre of a region on the surface.
    fixture_height: The height of a fixture's lowest marker.
    table_friction: The sliding friction of a table that is a plain box, whose
      size is then set here too.
    goal_height: Where goals look for a region, if not at `region_height`.
  """

  file: str
  surface: str
  floor_texture: str
  wall_texture: str
  camera_pos: Vector
  camera_quat: tuple[float, float, float, float]
  robot_pos: Vector
  pedestal: bool
  origin: tuple[float, float]
  region_height: float
  fixture_height: float
  table_friction: float | None = None
  goal_height: float | None = None


TABLE_HALF_SIZE = (0.5, 0.6, 0.025)
TABLE_CENTER_HEIGHT = 0.875

_TABLETOP = Arena(
  file="libero_tabletop_base_style.xml",
  surface="table",
  floor_texture="light-gray-floor-tile.png",
  wall_texture="light-gray-plaster.png",
  camera_pos=(0.6586131746834771, 0.0, 1.6103500240372423),
  camera_quat=_STEEP,
  robot_pos=(-0.66, 0.0, 0.912),
  pedestal=True,
  origin=(0.0, 0.0),
  region_height=0.895,
  fixture_height=0.86,
  table_friction=0.6,
)

BY_PROBLEM = {
  "libero_tabletop_manipulation": _TABLETOP,
  "libero_kitchen_tabletop_manipulation": dataclasses.replace(
    _TABLETOP,
    file="libero_kitchen_tabletop_base_style.xml",
    surface="kitchen_table",
    floor_texture="gray_ceramic_tile.png",
    wall_texture="yellow_linen_wall_texture.png",
    region_height=0.875,
    table_friction=1.0,
  ),
  "libero_study_tabletop_manipulation": dataclasses.replace(
    _TABLETOP,
    file="libero_study_base_style.xml",
    surface="study_table",
    camera_pos=(0.4586131746834771, 0.0, 1.6103500240372423),
    robot_pos=(-0.75, 0.0, 0.912),
    origin=(-0.2, 0.0),
    region_height=0.867,
    fixture_height=0.827,
    table_friction=None,
  ),
  "libero_living_room_tabletop_manipulation": Arena(
    file="libero_living_room_tabletop_base_style.xml",
    surface="living_room_table",
    floor_texture="seamless_wood_planks_floor.png",
    wall_texture="light-gray-plaster.png",
    camera_pos=(0.6065773716836134, 0.0, 0.96),
    camera_quat=_SHALLOW,
    robot_pos=(-0.51, 0.0, 0.42),
    pedestal=False,
    origin=(0.0, 0.0),
    region_height=0.41,
    fixture_height=0.396,
  ),
  "libero_coffee_table_manipulation": Arena(
    file="libero_coffee_table_base_style.xml",
    surface="coffee_table",
    floor_texture="seamless_wood_planks_floor.png",
    wall_texture="light-gray-plaster.png",
    camera_pos=(1.5, 0.0, 0.9),
    camera_quat=(0.56, 0.43, 0.43, 0.56),
    robot_pos=(-0.51, 0.0, 0.41),
    pedestal=False,
    origin=(0.0, 0.0),
    region_height=0.41,
    fixture_height=0.396,
    goal_height=0.02,  # The original leaves these regions under the table.
  ),
  "libero_floor_manipulation": Arena(
    file="libero_floor_base_style.xml",
    surface="floor",
    floor_texture="light-gray-floor-tile.png",
    wall_texture="light-gray-plaster.png",
    camera_pos=(0.8965773716836134, 5.216182733499864e-07, 0.65),
    camera_quat=_SHALLOW,
    robot_pos=(-0.6, 0.0, 0.0),
    pedestal=False,
    origin=(0.0, 0.0),
    region_height=0.02,
    fixture_height=-0.06,
  ),
}
