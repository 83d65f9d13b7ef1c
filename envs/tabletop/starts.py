"""Draws where everything is when an episode begins.

Only `random.Random.random` is called, whose sequence Python promises to keep.
"""

import math
import random

import numpy as np

from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import scene

_Point = tuple[float, float]

_HALF_AREA = (0.115, 0.155)
# Open fingers fit beside every object, and nothing starts on a place.
_SPACING = 0.088
_NEAR, _FAR = 0.105, 0.17
_CLEARLY = 0.07  # How much further left the left cube is, at least.
_DIRECTIONS = {
  "left": (0, -1),
  "right": (0, 1),
  "front": (1, 0),
  "back": (-1, 0),
}
_MOST_YAW = 0.2
_TRIES = 30


def draw(layout: catalog.Layout, rng: random.Random) -> scene.Configuration:
  """Returns a start, in which everything is at rest."""

  def between(low: float, high: float) -> float:
    return low + (high - low) * rng.random()

  points = None
  while points is None:
    points = _scatter(layout.relation, rng)
  hand = [between(-0.13, -0.02), between(-0.1, 0.1), between(0.1, 0.14), 0.0]
  qpos = [*arm.joints(np.array(hand)), *[scene.FINGER_TRAVEL] * 2]
  for name in scene.OBJECTS:
    half = between(-_MOST_YAW, _MOST_YAW) / 2
    qpos += [*points[name], scene.RADIUS, math.cos(half), 0, 0, math.sin(half)]
  return scene.Configuration(
    np.array(qpos, np.float32),
    np.array([points[name] for name in scene.PLACES], np.float32),
    np.array(_paint(layout, rng), np.int32),
  )


def _paint(layout: catalog.Layout, rng: random.Random) -> list[int]:
  names, colors = list(scene.COLORS), list(layout.colors)
  for index, color in enumerate(layout.colors):
    if color is None:
      taken = colors[:2] if scene.SHAPES[index] == "cube" else []
      free = [name for name in names if name not in taken]
      colors[index] = free[int(rng.random() * len(free))]
  return [names.index(str(color)) for color in colors]


def _scatter(
  relation: str | None, rng: random.Random
) -> dict[str, _Point] | None:
  """Places the items one by one, or gives up if one finds no room."""
  points: dict[str, _Point] = {}
  for name in (*scene.PLACES, "ball", "capsule", "cube_1", "cube_2"):
    if name == "cube_1" and relation == "mat":
      points[name] = points["mat"]
      continue
    for _ in range(_TRIES):
      x, y = ((2 * rng.random() - 1) * half for half in _HALF_AREA)
      if _fits(name, (x, y), points, relation):
        points[name] = (x, y)
        break
    else:
      return None
  return points


def _fits(
  name: str, point: _Point, points: dict[str, _Point], relation: str | None
) -> bool:
  # The mat's corners reach further than anything else.
  room = _SPACING + (0.022 if name == "mat" else 0)
  if any(math.dist(point, other) < room for other in points.values()):
    return False
  if relation in ("ball", "capsule") and name.startswith("cube"):
    distance = math.dist(point, points[relation])
    return distance < _NEAR if name == "cube_1" else distance > _FAR
  if relation in _DIRECTIONS and name == "cube_2":
    along_x, along_y = _DIRECTIONS[relation]
    x, y = points["cube_1"]
    return (x - point[0]) * along_x + (y - point[1]) * along_y > _CLEARLY
  return True
