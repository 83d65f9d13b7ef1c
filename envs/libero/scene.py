"""The three models of one scene: for physics, the arm alone, and images."""

from collections.abc import Iterable
import copy
from xml.etree import ElementTree

import mujoco

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.physics import engine

CAMERAS = {"main": "agentview", "wrist": "robot0_eye_in_hand"}
IMAGE_SIZE = 256
SURFACES = ("table", "floor")
STOVES = ("flat_stove", "yellow_stove")  # The second is LIBERO-PRO's.
GRIP_SITE = "gripper0_grip_site"
HAND_BODY = "robot0_right_hand"
ROBOT_PARTS = {"arm": "robot0_", "mount": "mount0_", "gripper": "gripper0_"}


def root_body(instance: str) -> str:
  """Returns the name of an object's, a fixture's or the gripper's top body."""
  return HAND_BODY if instance == "gripper" else f"{instance}_main"


def burners(layout: mjcf.Layout) -> dict[str, str]:
  """Returns each stove's red site, with the knob's joint that lights it."""
  return {
    f"{name}_burner": f"{name}_button"
    for name, category in layout.objects + layout.fixtures
    if category in STOVES
  }


def compile_physics(
  assembly: mjcf.Assembly,
  layout: mjcf.Layout,
  touches: Iterable[tuple[str, str]] = (),
) -> engine.PhysicsScene:
  """Compiles the scene for a physics engine.

  Args:
    assembly: The scene.
    layout: What it holds.
    touches: Pairs of instances. Sensor `i` counts the contacts of pair `i`.
      `gripper` is the hand and all that it carries.

  Returns:
    The models, without visual meshes and textures, 98% of their size.
  """
  model = _physics_model(assembly, touches)
  fixtures = [model.body(root_body(name)).id for name, _ in layout.fixtures]
  return engine.PhysicsScene(
    model, _arm_model(assembly), GRIP_SITE, tuple(fixtures)
  )


def _physics_model(
  assembly: mjcf.Assembly, touches: Iterable[tuple[str, str]]
) -> mujoco.MjModel:
  root = copy.deepcopy(assembly.root)
  # Group 0 gives bodies their mass, whether it collides or not.
  mjcf.remove_all(
    root,
    [
      geom
      for geom in root.iter("geom")
      if geom.get("group", "0") != "0"
      and geom.get("contype") == geom.get("conaffinity") == "0"
    ],
  )
  sensors = ElementTree.SubElement(root, "sensor")
  for first, second in touches:
    subtrees = {"subtree1": root_body(first), "subtree2": root_body(second)}
    ElementTree.SubElement(sensors, "contact", subtrees, data="found")
  return _compile_bare(root)


def _arm_model(assembly: mjcf.Assembly) -> mujoco.MjModel:
  """Compiles the robot's joints and inertias alone."""
  root = copy.deepcopy(assembly.root)
  worldbody = mjcf.child(root, "worldbody")
  worldbody[:] = [mjcf.child(worldbody, "body[@name='robot0_base']")]
  mjcf.remove_all(root, root.iter("geom"))
  return _compile_bare(root)


def visual_xml(assembly: mjcf.Assembly, layout: mjcf.Layout) -> str:
  """Returns the MJCF that the renderer draws."""
  root = copy.deepcopy(assembly.root)
  # The original hides every marker but the burner.
  lit = burners(layout)
  mjcf.remove_all(
    root, [site for site in root.iter("site") if site.get("name") not in lit]
  )
  _drop_unseen_textures(root)
  for texture in root.iter("texture"):
    # Since MuJoCo 3.3.3 a PNG's own colour space would darken some floors.
    texture.set("colorspace", "linear")
  size = {"offwidth": str(IMAGE_SIZE), "offheight": str(IMAGE_SIZE)}
  ElementTree.SubElement(mjcf.child(root, "visual"), "global", size)
  mjcf.child(root, "size").attrib = {"memory": "1M"}
  return ElementTree.tostring(root, encoding="unicode")


def surface_materials(assembly: mjcf.Assembly) -> dict[str, tuple[str, ...]]:
  """Returns the materials of each of `SURFACES`. A room may have no table."""
  worldbody = mjcf.child(assembly.root, "worldbody")
  table = [
    geom
    for body in worldbody.iterfind("body")
    if body.get("name", "").endswith("table")
    for geom in body.iter("geom")
  ]
  floor = worldbody.findall(".//geom[@name='floor']")
  return {
    surface: tuple(
      {
        geom.attrib["material"]: None
        for geom in geoms
        if "material" in geom.attrib and geom.get("group", "0") != "0"
      }
    )
    for surface, geoms in zip(SURFACES, (table, floor), strict=True)
  }


def _drop_unseen_textures(root: ElementTree.Element) -> None:
  """Saves each rendering process up to 300 MB."""
  for geom in root.iter("geom"):
    if geom.get("group", "0") == "0":
      geom.attrib.pop("material", None)
  assets = mjcf.child(root, "asset")
  for tag in ("material", "texture"):
    used = {element.get(tag) for element in root.iterfind(f".//*[@{tag}]")}
    for asset in assets.findall(tag):
      if asset.get("name") not in used and asset.get("type") != "skybox":
        assets.remove(asset)


def instance_names(layout: mjcf.Layout) -> tuple[str, ...]:
  """Returns what each value of a mask stands for, in the original's order."""
  things = [name for name, _ in layout.objects + layout.fixtures]
  return ("background", *things, *ROBOT_PARTS)


def instance_of_body(
  model: mujoco.MjModel, layout: mjcf.Layout
) -> dict[str, int]:
  """Returns the mask value of each body that is not background."""
  names = instance_names(layout)
  roots = {root_body(name): value for value, name in enumerate(names)}
  values = {}
  for body in map(model.body, range(model.nbody)):
    top = model.body(body.rootid[0]).name
    if top in roots:
      values[body.name] = roots[top]
    for part, prefix in ROBOT_PARTS.items():
      if body.name.startswith(prefix):
        values[body.name] = names.index(part)
  return values


def _compile_bare(root: ElementTree.Element) -> mujoco.MjModel:
  meshes = {geom.get("mesh") for geom in root.iter("geom")}
  assets = mjcf.child(root, "asset")
  assets[:] = [
    asset
    for asset in assets
    if asset.tag == "mesh" and asset.get("name") in meshes
  ]
  for element in root.iter():
    element.attrib.pop("material", None)
  # The files' legacy limits would reserve over 200 MB for each simulation.
  mjcf.child(root, "size").attrib = {"memory": "64M"}
  try:
    return mujoco.MjModel.from_xml_string(
      ElementTree.tostring(root, encoding="unicode")
    )
  except ValueError as error:
    raise errors.UserError(
      f"MuJoCo cannot build the scene: {error}\nRun `vlatrace doctor` to check "
      "LIBERO's files."
    ) from None
