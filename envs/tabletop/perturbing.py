"""Perturbs a start of the tabletop, and how it looks."""

from typing import Any, NamedTuple

import mujoco
import numpy as np

from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import perturbing
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import scene

# A distractor is an upright cylinder, a shape that no instruction names.
DISTRACTOR_SIZE = (0.016, scene.RADIUS, 0.0)

_SHIFT_METRES = 0.06  # Any more, and some layouts fit nowhere within reach.
_DISTRACTOR_AREA = np.array([0.15, 0.19])
_DISTRACTOR_ROOM = 0.07  # It then clears a plate, and all but a mat's corners.
_UNDER_THE_TABLE = (0.0, 0.0, -1.0)
_TRIES = 1000


class Look(NamedTuple):
  """What changes a slot's images beside its configuration.

  Attributes:
    camera_position: The main camera's, `[3]`.
    camera_frame: Its axes, `[3, 3]`.
    light_direction: `[3]`.
    light_gain: What all colours are multiplied by, `[3]`.
    table_colour: RGB.
    distractor_positions: `[distractors, 3]`. Unused ones are under the table.
    distractor_colours: `[distractors, 3]`.
  """

  camera_position: Any
  camera_frame: Any
  light_direction: Any
  light_gain: Any
  table_colour: Any
  distractor_positions: Any
  distractor_colours: Any


def move(
  start: scene.Configuration, spec: task_lib.TaskSpec
) -> scene.Configuration:
  """Returns a start with its layout and its hand moved, if a task says so."""
  moved = scene.Configuration(*map(np.copy, start))
  if (objects := spec.perturbation(task_lib.OBJECTS)).severity:
    needed = np.isin(scene.ITEMS, spec.targets) & _in_reach(_points(start))
    shift = _first_in_reach(
      perturbing.shifts(objects, _SHIFT_METRES),
      _points(start)[needed],
      "the layout",
    )
    scene.object_positions(moved.qpos)[:, :2] += shift
    moved.places[:] += shift
  if (start_pose := spec.perturbation(task_lib.START_POSE)).severity:
    hand = arm.pose(start.qpos)
    shifts, turn = perturbing.hand_moves(start_pose)
    hand[:2] += _first_in_reach(shifts, hand[None, :2], "the hand")
    hand[3] += turn
    moved.qpos[:4] = arm.joints(hand)
  return moved


def look(start: scene.Configuration, spec: task_lib.TaskSpec) -> Look:
  """Returns how an episode looks, given the start that `move` returned."""
  model = scene.model()
  camera, frame = model.camera("main"), np.zeros(9)
  mujoco.mju_quat2Mat(frame, camera.quat)
  pose = perturbing.camera_pose(
    spec.perturbation(task_lib.CAMERA),
    camera.pos,
    frame.reshape(3, 3),
    surface_height=0.0,
  )
  gain, turn = perturbing.lighting(spec.perturbation(task_lib.LIGHT))
  colour, wood = spec.perturbation(task_lib.COLOUR), model.geom("table").rgba
  paint, _ = perturbing.surface_colours(colour)
  fields = (
    *pose,
    turn @ model.light_dir[0],
    gain,
    wood[:3] + colour.severity * (paint - wood[:3]),
    *_distractors(start, spec.perturbation(task_lib.DISTRACTORS)),
  )
  return Look(*(np.asarray(field, np.float32) for field in fields))


def _distractors(
  start: scene.Configuration, perturbation: task_lib.Perturbation
) -> tuple[np.ndarray, np.ndarray]:
  """Returns their positions, on free spots of the table, and their colours."""
  rng, taken = perturbation.rng(), _points(start)
  palette = np.array(list(scene.COLORS.values()))
  colours = palette[rng.permutation(len(palette))]
  positions = np.tile(_UNDER_THE_TABLE, (perturbing.MOST_DISTRACTORS, 1))
  for position in positions[: perturbing.distractor_count(perturbation)]:
    spots = rng.uniform(-_DISTRACTOR_AREA, _DISTRACTOR_AREA, (_TRIES, 2))
    room = np.linalg.norm(spots[:, None] - taken, axis=-1).min(axis=1)
    free = spots[room > _DISTRACTOR_ROOM]
    if not len(free):
      raise task_lib.UnplayableError("a distractor finds no room")
    position[:] = *free[0], DISTRACTOR_SIZE[1]
    taken = np.vstack([taken, free[0]])
  return positions, colours[: len(positions)]


def _points(configuration: scene.Configuration) -> np.ndarray:
  """Returns the x and y of each of `scene.ITEMS`."""
  objects = scene.object_positions(configuration.qpos)[:, :2]
  return np.vstack([objects, configuration.places])


def _in_reach(points: np.ndarray) -> np.ndarray:
  return np.asarray(
    ((points >= arm.LOWEST[:2]) & (points <= arm.HIGHEST[:2])).all(axis=-1)
  )


def _first_in_reach(
  shifts: np.ndarray, points: np.ndarray, what: str
) -> np.ndarray:
  """Returns the first shift that leaves all the points within reach."""
  for shift in shifts[:, :2]:
    if _in_reach(points + shift).all():
      return shift
  raise task_lib.UnplayableError(f"{what} cannot move so far within reach")
