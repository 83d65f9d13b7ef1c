"""When an object is held and when it is put down, in NumPy or JAX.

A goal is `[..., 2, 2]`: for each of two subgoals, an object and the item that
it must rest on, as indices into `scene.ITEMS`. A task with one subgoal repeats
it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import scene

_WIDTH = 2 * scene.RADIUS
_HEIGHT_TOLERANCE = 0.006
_AT_REST = 0.05  # Metres a second.


class Subgoals(NamedTuple):
  """How each subgoal stands, `[..., 2]` or `[..., 2, 3]`.

  Attributes:
    position: Where its object is.
    destination: Where the object would be, if it were put down perfectly.
    held: Whether the fingers are closed on it.
    placed: Whether it lies on its item, and the fingers have let go.
  """

  position: Any
  destination: Any
  held: Any
  placed: Any


def encode(predicates: Sequence[tuple[str, ...]]) -> np.ndarray:
  """Returns the goal that one or two of `("on", object, item)` make."""
  valid = all(
    len(words) == 3
    and words[0] == "on"
    and words[1] in scene.OBJECTS
    and words[2] in set(scene.ITEMS) - {words[1]}
    for words in predicates
  )
  if not valid or len(predicates) not in (1, 2):
    raise errors.UserError(
      f"The tabletop cannot test {'; '.join(map(' '.join, predicates))}. A "
      "goal is one or two of `on A B`, where A is one of "
      f"{', '.join(scene.OBJECTS)}, and B another of those, or "
      f"{' or '.join(scene.PLACES)}."
    )
  pairs = (predicates[0][1:], predicates[-1][1:])
  return np.array(
    [list(map(scene.ITEMS.index, pair)) for pair in pairs], np.int32
  )


def survey(configuration: scene.Configuration, goal: Any) -> Subgoals:
  """Measures a goal's two subgoals."""
  xp = configuration.qpos.__array_namespace__()
  objects = scene.object_positions(configuration.qpos)
  on_places = xp.concat(
    [
      configuration.places,
      xp.full_like(configuration.places[..., :1], scene.RADIUS),
    ],
    axis=-1,
  )
  on_objects = xp.concat([objects[..., :2], objects[..., 2:] + _WIDTH], axis=-1)
  spots = xp.concat([on_objects, on_places], axis=-2)
  position = xp.take_along_axis(objects, goal[..., :1], axis=-2)
  destination = xp.take_along_axis(spots, goal[..., 1:], axis=-2)

  from_hand = position - arm.pose(configuration.qpos)[..., None, :3]
  opening = arm.opening(configuration.qpos)[..., None]
  held = (
    (xp.linalg.norm(from_hand, axis=-1) < 1.5 * scene.RADIUS)
    & (opening > 0.6 * _WIDTH)
    & (opening < 1.45 * _WIDTH)
  )
  miss = position - destination
  on_a_place = goal[..., 1] >= len(scene.OBJECTS)
  reach = xp.where(on_a_place, scene.PLACE_RADIUS - 0.005, scene.RADIUS)
  placed = (
    (xp.linalg.norm(miss[..., :2], axis=-1) < reach)
    & (xp.abs(miss[..., 2]) < _HEIGHT_TOLERANCE)
    & ~held
  )
  return Subgoals(position, destination, held, placed)


def reached(configuration: scene.Configuration, qvel: Any, goal: Any) -> Any:
  """Returns whether every subgoal's object is placed and at rest."""
  xp = qvel.__array_namespace__()
  return xp.all(subgoals_reached(configuration, qvel, goal), axis=-1)


def subgoals_reached(
  configuration: scene.Configuration, qvel: Any, goal: Any
) -> Any:
  """Returns that for each of the two subgoals, `[..., 2]`."""
  xp = qvel.__array_namespace__()
  free = qvel[..., scene.ROBOT_JOINTS :].reshape(*qvel.shape[:-1], -1, 6)
  speeds = xp.linalg.norm(free[..., :3], axis=-1)
  still = xp.take_along_axis(speeds, goal[..., 0], axis=-1) < _AT_REST
  return survey(configuration, goal).placed & still
