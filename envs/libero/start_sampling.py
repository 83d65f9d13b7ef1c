"""Samples an initial state from a task file's regions, if none are stored.

Places and headings follow LIBERO's samplers. But an object is lowered onto its
support, not dropped from a marker's height, which MuJoCo 4.2 would throw about.
"""

from collections.abc import Collection
import graphlib

import mujoco
import numpy as np

from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import editing
from vlatrace_jax.envs.libero import goals
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.physics import controller

_HALF = 0.5**0.5
# Meshes lie in different frames. These stand them up, as wxyz.
_POSES = {
  (0.0, 0.0, _HALF, _HALF): "alphabet_soup tomato_sauce",
  (0.5, 0.5, 0.5, 0.5): (
    "apple banana beer coke cup ketchup macaroni_and_cheese mayo milk "
    "new_salad_dressing orange_juice salad_dressing"
  ),
  (0.0, 0.0, 0.0, 1.0): (
    "bowl_drainer butter chocolate_pudding cream_cheese desk_caddy moka_pot "
    "popcorn white_storage_box wine_bottle wine_rack wooden_shelf wooden_tray "
    "wooden_two_layer_shelf"
  ),
  (-_HALF, 0.0, 0.0, _HALF): "porcelain_mug red_coffee_mug white_yellow_mug",
}
_POSE_OF = {
  name: pose for pose, names in _POSES.items() for name in names.split()
}
_JOINTS = {
  ("open", "wooden_cabinet"): (-0.16, -0.14),
  ("open", "white_cabinet"): (-0.16, -0.14),
  ("open", "short_cabinet"): (0.10, 0.16),
  ("open", "short_fridge"): (2.0, 2.7),
  ("open", "microwave"): (-2.094, -1.3),
  ("turnon", "flat_stove"): (goals.STOVE_ON_FROM, 2.1),
}
_ARM_NOISE, _FINGERS = 0.02, (0.020833, -0.020833)
_ABOVE, _JITTER = 0.05, 0.01  # Metres.
_TRIES, _FRESH_STARTS = 10, 100


def supports(problem: bddl.Problem) -> dict[str, bddl.Predicate]:
  """Returns where each object starts, supports first, or says what is wrong."""
  things = {**problem.objects, **dict(mjcf.Layout.of(problem).fixtures)}
  placed: dict[str, bddl.Predicate] = {}
  for fact in problem.initial:
    verb, *names = fact
    problem.check_names(fact)
    kind = things.get(problem.owner(names[0])) if names else None
    if verb in ("on", "in") and len(names) == 2 and names[0] in things:
      if placed.setdefault(names[0], fact) != fact:
        raise problem.error(fact, f"{names[0]} is placed twice")
    elif len(names) != 1 or not (
      (verb, kind) in _JOINTS or verb in ("close", "turnoff")
    ):
      raise problem.error(fact, f"no start can be drawn for ({' '.join(fact)})")
  below = {}
  for name in filter(placed.__contains__, things):
    place = placed[name][2]
    owner, region = problem.owner(place), problem.regions.get(place)
    if owner in things and owner not in placed:
      raise problem.error(owner, f"{owner} has no place under :init")
    on_table = owner not in things or name not in problem.objects
    if on_table and not (region and region.rectangles):
      raise problem.error(placed[name], f"{place} is no region with :ranges")
    below[name] = {owner} & things.keys()
  try:
    order = list(graphlib.TopologicalSorter(below).static_order())
  except graphlib.CycleError as error:
    name = error.args[1][0]
    raise problem.error(placed[name], f"{name} rests on itself") from None
  return {name: placed[name] for name in order if name in problem.objects}


def draw(
  problem: bddl.Problem,
  editor: scene_editor.SceneEditor,
  fixtures: tuple[np.ndarray, np.ndarray],
  rng: np.random.RandomState,
  absent: Collection[str] = (),
) -> np.ndarray:
  """Returns time, qpos and qvel, as in a row of an init file.

  Args:
    problem: The task.
    editor: Its scene.
    fixtures: Their positions and orientations.
    rng: Decides the rest.
    absent: Objects to leave out of the scene.
  """
  model, data = editor.model, editor.data
  editor.load(model.qpos0, *fixtures)
  arm = rng.normal(controller.HOME_POSTURE, _ARM_NOISE)
  data.qpos[: controller.FINGERS.stop] = *arm, *_FINGERS
  for verb, name, *_ in problem.initial:
    if span := _JOINTS.get(
      (verb, problem.fixtures.get(problem.owner(name), ""))
    ):
      data.qpos[goals.joints_of(problem, model, name)] = rng.uniform(*span)
  facts = [
    fact for name, fact in supports(problem).items() if name not in absent
  ]
  for _ in range(_FRESH_STARTS):  # One object may leave the next no room.
    # Those that have no place stay where they are put here.
    for number, name in enumerate(problem.objects):
      editor.pose(name)[3:] = _orientation(problem.objects[name], rng)
      editing.put_away(editor, name, number)
    for fact in facts:
      if not any(
        _try_to_place(problem, editor, fact, rng) for _ in range(_TRIES)
      ):
        break
    else:
      editor.settle()
      return np.concatenate([[0], data.qpos, np.zeros(model.nv)])
  raise problem.error(fact, f"{fact[1]} finds no room at {fact[2]}")


def upright(category: str) -> tuple[float, ...]:
  """Returns the quaternion that stands an object up, unless it is a book."""
  return _POSE_OF.get(category, (_HALF, 0, 0, _HALF))


def _orientation(
  category: str, rng: np.random.RandomState
) -> tuple[float, ...]:
  if category in ("black_book", "yellow_book"):
    half = rng.uniform(np.pi / 8, np.pi / 4)
    return (-np.sin(half), 0, 0, np.cos(half))
  return upright(category)


def _try_to_place(
  problem: bddl.Problem,
  editor: scene_editor.SceneEditor,
  fact: bddl.Predicate,
  rng: np.random.RandomState,
) -> bool:
  verb, name, place = fact
  layout, owner = mjcf.Layout.of(problem), problem.owner(place)
  mujoco.mj_kinematics(editor.model, editor.data)
  if owner not in dict(layout.objects + layout.fixtures):
    rectangles = problem.regions[place].rectangles
    corners = rectangles[rng.randint(len(rectangles))]
    point = rng.uniform(corners[:2], corners[2:]) + layout.arena.origin
    height, owner = layout.arena.region_height + _ABOVE, "background"
  elif place == owner:
    point = editor.data.body(f"{owner}_main").xpos[:2].copy()
    height = editor.heights(owner)[1] + _JITTER
  else:
    try:
      *point, height = editor.data.site(place).xpos
    except KeyError:
      raise problem.error(fact, f"{owner} has no region {place}") from None
    point += rng.uniform(-_JITTER, _JITTER, 2)
    height += _ABOVE if verb == "on" else 0
  editor.pose(name)[:2] = point
  editor.set_height(name, height)
  return not editor.overlapping(name, 0) and editor.lower(name, 4 * _ABOVE) == [
    owner
  ]
