"""Edits a start. All stays flat on the table, so nothing needs to settle."""

from collections.abc import Sequence

import mujoco
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import scene

_OUT_OF_SIGHT = 6.0  # Metres along x, behind both cameras.
_DEEPEST = 1e-3


def check(changes: Sequence[task_lib.Change]) -> None:
  """Refuses changes that no start can take."""
  for change in changes:
    if change.kind == "recolour":
      if change.thing not in scene.OBJECTS:
        raise errors.unknown("object to recolour", change.thing, scene.OBJECTS)
      if change.colour not in scene.COLORS:
        raise errors.unknown("colour", change.colour, scene.COLORS)


def apply(
  start: scene.Configuration, spec: task_lib.TaskSpec
) -> scene.Configuration:
  """Returns a start with a task's changes, or raises if it is unplayable."""
  configuration = scene.Configuration(*map(np.copy, start))
  views = [
    *scene.object_positions(configuration.qpos)[:, :2],
    *configuration.places,
  ]
  points = dict(zip(scene.ITEMS, views, strict=True))
  for change in spec.changes:
    point = points[change.thing]
    if change.kind == "move":
      point += change.offset
      if ((point < arm.LOWEST[:2]) | (point > arm.HIGHEST[:2])).any():
        raise task_lib.UnplayableError(f"{change.thing} is out of reach")
    elif change.kind == "swap":
      other = points[change.other]
      point[:], other[:] = other.copy(), point.copy()
    elif change.kind == "remove":
      point[:] = _OUT_OF_SIGHT + scene.ITEMS.index(change.thing), 0
    else:
      colour = list(scene.COLORS).index(change.colour)
      configuration.colors[scene.OBJECTS.index(change.thing)] = colour
  if overlapping := _overlapping(configuration):
    raise task_lib.UnplayableError(f"{' and '.join(overlapping)} overlap")
  for goal in spec.goals:
    if goals.survey(configuration, goals.encode(goal.predicates)).placed.all():
      raise task_lib.UnplayableError(
        f"the {goal.name} goal holds from the start"
      )
  return configuration


def _overlapping(configuration: scene.Configuration) -> list[str]:
  if (
    np.linalg.norm(np.subtract(*configuration.places)) < 2 * scene.PLACE_RADIUS
  ):
    return list(scene.PLACES)
  model = scene.model()
  data = mujoco.MjData(model)
  data.qpos[:] = configuration.qpos
  mujoco.mj_kinematics(model, data)
  mujoco.mj_collision(model, data)
  pairs = scene.instance_of_geom()[data.contact.geom]
  deep = pairs[data.contact.dist < -_DEEPEST]
  if not len(deep):
    return []
  return [scene.INSTANCES[instance] for instance in sorted(deep[0])]
