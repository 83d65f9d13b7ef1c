"""What the name of one of LIBERO-Plus's variants says."""

import dataclasses
import functools
import pathlib
import re

import mujoco
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.envs import perturbing
from vlatrace_jax.envs.libero import arenas
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.system import lists

LISTING = "benchmark/task_classification.json"
# Our name for each category of that file, in the published table's order.
CATEGORIES = {
  "Camera Viewpoints": "camera",
  "Robot Initial States": "robot",
  "Language Instructions": "language",
  "Light Conditions": "light",
  "Background Textures": "background",
  "Sensor Noise": "noise",
  "Objects Layout": "layout",
}

_ENDING = re.compile(
  r"(?P<own>_language_\d+|_(?:table|tb|light|add)_\d+"
  r"|(?:_moved)?_level\d+_sample\d+)?"
  r"(?:_view_(?P<view>\d+(?:_\d+){4})_initstate_(?P<robot>\d+)"
  r"(?:_noise_(?P<noise>\d+))?)?"
)
_USUAL_VIEW = "0_0_100_0_0"
_ROBOTS, _NOISES = 500, 50
_PIVOT = np.array([0.0, 0.0, 0.8])  # In every arena, the floor too.
_Y, _Z = np.eye(3)[1:]


@dataclasses.dataclass(frozen=True)
class Variant:
  """One of the benchmark's tasks.

  Attributes:
    name: Its own.
    category: A value of `CATEGORIES`.
    base_task: The number of the task of LIBERO's that it varies.
    file_name: That of its task file, without the ending.
    view: The camera's azimuth and elevation in degrees, its distance in
      percent, and the yaw and pitch of its aim.
    robot: The number of the arm's reset pose, or 0 for the usual one.
    noise: The number of the main camera's noise, or 0 for none.
  """

  name: str
  category: str
  base_task: int
  file_name: str
  view: tuple[int, ...]
  robot: int
  noise: int

  def camera_pose(self, arena: arenas.Arena) -> messages.Pose:
    """Returns the main camera's, rounded at each stage as the original's is."""
    azimuth, elevation, distance, yaw, pitch = self.view
    position = np.array(arena.camera_pos)
    quaternion = np.array(arena.camera_quat)
    if elevation:
      turn = perturbing.rotation(_Y, np.radians(-elevation))
      position = (_PIVOT + turn @ (position - _PIVOT)).round(4)
      quaternion = _turned(quaternion, _Y, -elevation)
    position = (perturbing.rotation(_Z, np.radians(azimuth)) @ position).round(
      4
    )
    quaternion = _turned(quaternion, _Z, azimuth)
    position = (_PIVOT + (position - _PIVOT) * distance / 100).round(4)
    for axis, degrees in ((_Z, yaw), (_Y, -pitch)):
      if degrees:
        quaternion = _turned(quaternion, axis, degrees)
    return position, quaternion

  @property
  def posture(self) -> np.ndarray:
    """The joint angles that the controller keeps from the arm's reset."""
    return _postures()[self.robot]


def read(folder: pathlib.Path, base: str) -> list[Variant]:
  """Returns the variants of a suite of LIBERO, in the benchmark's order."""
  file = folder / LISTING
  listing = lists.json_of(file)
  try:
    return [
      _variant(row["name"], CATEGORIES[row["category"]], base)
      for row in sorted(listing[base], key=lambda row: row["id"])
    ]
  except (AttributeError, KeyError, TypeError, ValueError) as error:
    raise errors.UserError(
      f"{file} does not list the variants of {base} as LIBERO-Plus does "
      f"({type(error).__name__}: {error}). Restore it."
    ) from None


def _variant(name: str, category: str, base: str) -> Variant:
  for number, task in enumerate(catalog.tasks(base)):
    match = _ENDING.fullmatch(name.removeprefix(task.name))
    if not (name.startswith(task.name) and match):
      continue
    robot, noise = int(match["robot"] or 0), int(match["noise"] or 0)
    if robot <= _ROBOTS and noise <= _NOISES:
      return Variant(
        name=name,
        category=category,
        base_task=number,
        file_name=task.name + (match["own"] or ""),
        view=tuple(map(int, (match["view"] or _USUAL_VIEW).split("_"))),
        robot=robot,
        noise=noise,
      )
  raise ValueError(f"{name!r} is no known variant of a task")


def _turned(
  quaternion: np.ndarray, axis: np.ndarray, degrees: float
) -> np.ndarray:
  turn, turned = np.zeros((2, 4))
  mujoco.mju_axisAngle2Quat(turn, axis, np.radians(degrees))
  mujoco.mju_mulQuat(turned, turn, quaternion / np.linalg.norm(quaternion))
  return turned.round(4)


@functools.cache
def _postures() -> np.ndarray:
  """Draws the reset poses as their authors did: 0.1 rad more every hundred."""
  directions = np.random.RandomState(42).randn(_ROBOTS, controller.ARM_JOINTS)
  directions /= np.linalg.norm(directions, axis=1, keepdims=True)
  sizes = 0.1 * (1 + np.arange(_ROBOTS)[:, None] // 100)
  home = controller.HOME_POSTURE
  return np.vstack([home, home + sizes * directions])
