"""Edits a start of a LIBERO scene, and lets it settle."""

from collections.abc import Sequence
import dataclasses

import numpy as np
from PIL import ImageColor

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine

_CLEARANCE, _FALLEN = 0.001, 0.1  # Metres.


def check(changes: Sequence[task_lib.Change], layout: mjcf.Layout) -> None:
  """Refuses changes that no start can take."""
  objects = dict(layout.objects)
  for change in changes:
    names = list(filter(None, [change.thing, change.other]))
    if change.kind == "recolour":
      colour(change.colour)
      known = objects | dict(layout.fixtures)
      if change.thing not in known:
        raise errors.unknown("thing to recolour", change.thing, known)
    elif fixed := [name for name in names if name not in objects]:
      raise errors.UserError(
        f"{fixed[0]} is fixed in place. Choose from: {', '.join(objects)}."
      )


def colour(name: str) -> tuple[float, ...]:
  """Returns RGB from 0 to 1."""
  try:
    return tuple(value / 255 for value in ImageColor.getrgb(name)[:3])
  except ValueError:
    raise errors.UserError(
      f"Unknown colour {name!r}. Use a name such as red, or #rrggbb."
    ) from None


def put_away(editor: scene_editor.SceneEditor, name: str, number: int) -> None:
  """Lays an object on the floor, far behind the cameras."""
  editor.pose(name)[:2] = 10 + number, 0
  editor.set_height(name, 0.01)


def apply(
  start: engine.Start,
  changes: Sequence[task_lib.Change],
  editor: scene_editor.SceneEditor,
  layout: mjcf.Layout,
) -> engine.Start:
  """Returns where a changed start comes to rest. The robot stays as it was."""
  changes = [change for change in changes if change.kind != "recolour"]
  if not changes:
    return start
  editor.load(start.qpos, start.fixture_pos, start.fixture_quat)
  moved: list[str] = []
  for number, change in enumerate(changes):
    name, pose = change.thing, editor.pose(change.thing)
    if change.kind == "remove":
      put_away(editor, name, number)
      moved = [other for other in moved if other != name]
    elif change.kind == "move":
      pose[:3] += (*change.offset, _CLEARANCE)
      moved.append(name)
    else:
      pair = [name, change.other]
      spots = [
        (editor.pose(swapped)[:2].copy(), editor.heights(swapped)[0])
        for swapped in pair
      ]
      for swapped, (point, height) in zip(pair, spots[::-1], strict=True):
        editor.pose(swapped)[:2] = point
        editor.set_height(swapped, height + _CLEARANCE)
      moved += pair
  for name in moved:
    if others := editor.overlapping(name):
      other = others[0].replace("background", "the room")
      raise task_lib.UnplayableError(f"{name} and {other} overlap")
  if not editor.settle():
    raise task_lib.UnplayableError("the edited scene does not settle")
  for name in moved:
    if editor.heights(name)[0] < layout.arena.region_height - _FALLEN:
      raise task_lib.UnplayableError(f"{name} fell off the table")

  def joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    robot = controller.FINGERS.stop
    return np.concatenate([old[:robot], new[robot:]])

  return dataclasses.replace(
    start,
    qpos=joined(start.qpos, editor.data.qpos),
    qvel=joined(start.qvel, editor.data.qvel),
    seen_qpos=joined(start.seen_qpos, editor.data.qpos),
  )
