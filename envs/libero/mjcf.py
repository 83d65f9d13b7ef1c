"""Assembles a scene's MJCF from LIBERO's and robosuite's model files.

The pieces are joined as text, as robosuite joins them. MuJoCo's own attachment
would honour each file's compiler settings and refuse the duplicate asset names
in LIBERO's files, and so would build a different model.
"""

from collections.abc import Iterable
import dataclasses
import itertools
import os
import pathlib
from xml.etree import ElementTree

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import arenas
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import sources as sources_lib

Element = ElementTree.Element

_OBJECT_FILES = (
  "articulated_objects/{0}.xml",
  "stable_hope_objects/{0}/{0}.xml",
  "stable_scanned_objects/{0}/{0}.xml",
  "turbosquid_objects/{0}/{0}.xml",
)
_NAMING_ATTRIBUTES = ("name", "material", "texture", "mesh", "joint", "site")
_MOUNT_TOP_BELOW_BASE = 0.01


@dataclasses.dataclass(frozen=True)
class Layout:
  """What decides a scene's model. Tasks with equal layouts share a batch.

  Attributes:
    arena: The room.
    objects: `(name, category)` of each movable object.
    fixtures: `(name, category)` of each cabinet, stove or rack.
  """

  arena: arenas.Arena
  objects: tuple[tuple[str, str], ...]
  fixtures: tuple[tuple[str, str], ...]

  @classmethod
  def of(cls, problem: bddl.Problem) -> "Layout":
    """Returns the layout of a task."""
    arena = problem.room or arenas.BY_PROBLEM.get(problem.arena)
    if arena is None:
      unknown = errors.unknown("problem", problem.arena, arenas.BY_PROBLEM)
      raise problem.error(problem.arena, str(unknown).rstrip("."))
    fixtures = [
      (name, category)
      for name, category in problem.fixtures.items()
      if category != arena.surface
    ]
    return cls(arena, tuple(problem.objects.items()), tuple(fixtures))


@dataclasses.dataclass(frozen=True)
class Assembly:
  """A scene as MJCF.

  Attributes:
    root: The `<mujoco>` element. Copy it before changing it.
    files: Every file that it was made from or refers to.
    lowest_marker: Each object's and fixture's lowest point, from its origin.
  """

  root: Element
  files: tuple[pathlib.Path, ...]
  lowest_marker: dict[str, float]


def numbers(values: Iterable[float]) -> str:
  """Writes a vector as an attribute."""
  return " ".join(repr(float(value)) for value in values)


def child(parent: Element, path: str) -> Element:
  """Returns an element that must exist."""
  found = parent.find(path)
  if found is None:
    raise errors.UserError(
      f"The model file {parent.get('model', parent.tag)!r} has no {path}. Run "
      "`vlatrace doctor` to check LIBERO's files."
    )
  return found


def remove_all(root: Element, unwanted: Iterable[Element]) -> None:
  """Removes elements from anywhere in a tree."""
  removed = set(unwanted)
  for parent in root.iter():
    parent[:] = [element for element in parent if element not in removed]


def assemble(layout: Layout, sources: sources_lib.Sources) -> Assembly:
  """Joins room, robot, objects and fixtures, in the original's order."""
  used: list[pathlib.Path] = []

  def load(source: sources_lib.Source, path: str, prefix: str = "") -> Element:
    used.append(source.path(path))
    return _load(used[-1], prefix)

  root = load(sources.robosuite, "base.xml")
  worldbody = child(root, "worldbody")
  arena = layout.arena
  room = load(sources.libero, os.path.join("assets/scenes", arena.file))
  _furnish(room, arena)
  _merge(root, room, worldbody, child(room, "worldbody"))

  arm = load(sources.robosuite, "robots/panda/robot.xml", "robot0_")
  _set_up_arm(arm, arena)
  _merge(root, arm, worldbody, child(arm, "worldbody"))
  mount_file = "rethink_mount" if arena.pedestal else "null_mount"
  mount = load(sources.robosuite, f"mounts/{mount_file}.xml", "mount0_")
  lift = _MOUNT_TOP_BELOW_BASE if arena.pedestal else 0.0
  child(mount, "worldbody/body").set("pos", numbers((0, 0, lift)))
  base = child(worldbody, "body[@name='robot0_base']")
  _merge(root, mount, base, child(mount, "worldbody"))
  gripper = load(sources.robosuite, "grippers/panda_gripper.xml", "gripper0_")
  hand = child(worldbody, ".//body[@name='robot0_right_hand']")
  _merge(root, gripper, hand, child(gripper, "worldbody"))

  lowest_marker = {}
  for name, category in layout.objects + layout.fixtures:
    path = _object_file(category, sources)
    part = load(sources.libero, path, f"{name}_")
    body = child(part, f"worldbody/body/body[@name='{name}_object']")
    body.set("name", f"{name}_main")
    if (name, category) in layout.objects:
      joint = {"name": f"{name}_joint0", "type": "free", "damping": "0.0005"}
      body.append(Element("joint", joint))
    _merge(root, part, worldbody, [body])
    marker = child(part, f"worldbody/body/site[@name='{name}_bottom_site']")
    lowest_marker[name] = float(marker.attrib["pos"].split()[2])

  assets = [
    pathlib.Path(asset.attrib["file"]) for asset in root.findall(".//*[@file]")
  ]
  return Assembly(root, tuple(dict.fromkeys(used + assets)), lowest_marker)


def check_objects(problem: bddl.Problem, sources: sources_lib.Sources) -> None:
  """Names the first object of a task file that has no model, with its line."""
  layout = Layout.of(problem)
  for name, category in layout.objects + layout.fixtures:
    try:
      _object_file(category, sources)
    except errors.UserError as error:
      located = problem.error(name, str(error).rstrip("."))
      raise sources_lib.MissingAssetError(str(located), category) from None


def _object_file(category: str, sources: sources_lib.Sources) -> str:
  libero = sources.libero
  folders = [libero.folder, *filter(None, [sources.more_objects])]
  for folder, name in itertools.product(folders, _OBJECT_FILES):
    path = f"assets/{name.format(category)}"
    if path in libero.project.pins:
      return path
    if (folder / path).is_file():
      return str(folder / path)
  if (file := sources.object_files.get(category)) and file.is_file():
    return str(file)
  searched = " or ".join(f"{folder}/assets" for folder in folders)
  raise errors.UserError(
    f"The asset {category} is missing: there is no {category}.xml under "
    f"{searched}. Add its folder to stable_hope_objects there."
  )


def _load(path: pathlib.Path, prefix: str) -> Element:
  """Reads a model file and makes it independent of its folder and defaults."""
  try:
    root = ElementTree.parse(path).getroot()
  except ElementTree.ParseError as error:
    raise errors.UserError(
      f"{path} is damaged ({error}). Restore it, or run "
      "`vlatrace download libero`."
    ) from None
  defaults = {
    (group.get("class"), element.tag): element.attrib
    for group in root.iterfind("default/default")
    for element in group
  }
  remove_all(root, root.findall("default"))
  for element in root.iter():
    attributes = element.attrib
    group_name = attributes.pop("class", None)
    for key, value in defaults.get((group_name, element.tag), {}).items():
      attributes.setdefault(key, value)
    if "file" in attributes:
      attributes["file"] = os.path.normpath(path.parent / attributes["file"])
    for key in _NAMING_ATTRIBUTES:
      if key in attributes:
        attributes[key] = prefix + attributes[key]
  return root


def _merge(
  root: Element, part: Element, parent: Element, bodies: Iterable[Element]
) -> None:
  parent.extend(bodies)
  child(root, "actuator").extend(part.findall("actuator/*"))
  assets = child(root, "asset")
  known = {(asset.tag, asset.get("name")) for asset in assets}
  for asset in part.findall("asset/*"):
    # Of two assets with one name, the original keeps the first.
    if (asset.tag, asset.get("name")) not in known:
      known.add((asset.tag, asset.get("name")))
      assets.append(asset)


def _furnish(room: Element, arena: arenas.Arena) -> None:
  textures = {"texplane": arena.floor_texture, "tex-wall": arena.wall_texture}
  for name, file_name in textures.items():
    texture = child(room, f"asset/texture[@name='{name}']")
    path = pathlib.Path(texture.attrib["file"]).parent / file_name
    texture.set("file", str(path))
  camera = child(room, ".//camera[@name='agentview']")
  camera.set("pos", numbers(arena.camera_pos))
  camera.set("quat", numbers(arena.camera_quat))
  if arena.table_friction is None:
    return
  table = child(room, "worldbody/body[@name='table']")
  table.set("pos", numbers((0, 0, arenas.TABLE_CENTER_HEIGHT)))
  child(table, "geom[@name='table_visual']").set(
    "size", numbers(arenas.TABLE_HALF_SIZE)
  )
  top = child(table, "geom[@name='table_collision']")
  top.set("size", numbers(arenas.TABLE_HALF_SIZE))
  top.set("friction", numbers((arena.table_friction, 0.005, 0.0001)))
  half_leg = arenas.TABLE_CENTER_HEIGHT / 2
  x, y = (half - 0.1 for half in arenas.TABLE_HALF_SIZE[:2])
  corners = itertools.product((x, -x), (y, -y))
  for number, corner in enumerate(corners, start=1):
    leg = child(table, f"geom[@name='table_leg{number}_visual']")
    leg.set("pos", numbers((*corner, -half_leg)))
    leg.set("size", numbers((0.025, half_leg)))


def _set_up_arm(arm: Element, arena: arenas.Arena) -> None:
  child(arm, "worldbody/body").set("pos", numbers(arena.robot_pos))
  for number, joint in enumerate(arm.iterfind("worldbody//joint"), start=1):
    joint.attrib.setdefault("frictionloss", "0.1")
    joint.attrib.setdefault("armature", repr(5.0 / number))
    joint.set("damping", "0.1" if number <= 5 else "0.01")
