"""Perturbs a start of a LIBERO scene, and how it looks."""

import dataclasses

import mujoco
import numpy as np

from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import perturbing
from vlatrace_jax.envs.libero import arenas
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.rendering import messages

_ARM = slice(controller.ARM_JOINTS)
_SHIFT_METRES = 0.1
_SLIP = 0.01  # Metres that a shifted object may settle away from its place.
_NEWTON_STEPS, _POSE_TOLERANCE = 30, 1e-9


def shift_layout(
  start: engine.Start,
  perturbation: task_lib.Perturbation,
  editor: scene_editor.SceneEditor,
  layout: mjcf.Layout,
) -> tuple[engine.Start, np.ndarray]:
  """Moves all objects and fixtures as one, so that instructions stay true.

  Args:
    start: Where they are.
    perturbation: Of the objects.
    editor: Their scene.
    layout: What it holds.

  Returns:
    The new start, and the shift, by which the goal's regions must move too.
  """
  if not perturbation.severity:
    return start, np.zeros(3)
  first = [
    editor.model.joint(f"{name}_joint0").qposadr[0]
    for name, _ in layout.objects
  ]
  columns = np.array(first, int)[:, None] + np.arange(3)
  things = [name for name, _ in layout.objects + layout.fixtures]

  def overlaps(of: engine.Start) -> set[tuple[str, str]]:
    editor.load(of.qpos, of.fixture_pos, of.fixture_quat)
    return {
      (name, other) for name in things for other in editor.overlapping(name)
    }

  usual_overlaps = overlaps(start)
  editor.settle()
  at_rest = editor.data.qpos[columns]
  for shift in perturbing.shifts(perturbation, _SHIFT_METRES):
    change = np.zeros_like(start.qpos)
    change[columns] = shift
    moved = dataclasses.replace(
      start,
      qpos=start.qpos + change,
      seen_qpos=start.seen_qpos + change,
      fixture_pos=start.fixture_pos + shift,
    )
    # Settling only tests the shift: an object may have left the table.
    if overlaps(moved) <= usual_overlaps and editor.settle():
      slips = editor.data.qpos[columns] - shift - at_rest
      if (np.abs(slips) < _SLIP).all():
        return moved, shift
  raise task_lib.UnplayableError("the layout finds no room so far away")


def move_hand(
  start: engine.Start,
  perturbation: task_lib.Perturbation,
  editor: scene_editor.SceneEditor,
) -> engine.Start:
  """Returns a start whose hand is moved sideways and turned, clear of all."""
  if not perturbation.severity:
    return start
  shifts, angle = perturbing.hand_moves(perturbation)
  turn = perturbing.rotation(np.array([0, 0, 1]), angle)
  for shift in shifts:
    editor.load(start.qpos, start.fixture_pos, start.fixture_quat)
    if _reach(editor, shift, turn) and not _robot_touches(editor):
      change = editor.data.qpos - start.qpos
      return dataclasses.replace(
        start,
        qpos=start.qpos + change,
        seen_qpos=start.seen_qpos + change,
        goal_rotation=turn @ start.goal_rotation,
      )
  raise task_lib.UnplayableError("the hand finds no room so far away")


def look(
  spec: task_lib.TaskSpec, arena: arenas.Arena, usual: messages.Look
) -> messages.Look:
  """Returns the `usual` look with a task's camera, lights and colours."""
  changed = usual
  if (camera := spec.perturbation(task_lib.CAMERA)).severity:
    name = scene.CAMERAS["main"]
    position, quaternion = usual.camera_poses.get(
      name, (arena.camera_pos, arena.camera_quat)
    )
    frame, moved = np.zeros(9), np.zeros(4)
    mujoco.mju_quat2Mat(
      frame, np.divide(quaternion, np.linalg.norm(quaternion))
    )
    position, frame = perturbing.camera_pose(
      camera, np.array(position), frame.reshape(3, 3), arena.region_height
    )
    mujoco.mju_mat2Quat(moved, frame.ravel())
    changed = dataclasses.replace(
      changed, camera_poses={name: (position, moved)}
    )
  if (light := spec.perturbation(task_lib.LIGHT)).severity:
    gain, turn = perturbing.lighting(light)
    changed = dataclasses.replace(changed, light_gain=gain, light_turn=turn)
  if (colour := spec.perturbation(task_lib.COLOUR)).severity:
    tints = 1 + colour.severity * (perturbing.surface_colours(colour) - 1)
    changed = dataclasses.replace(
      changed, tints=dict(zip(scene.SURFACES, tints, strict=True))
    )
  return changed


def _reach(
  editor: scene_editor.SceneEditor, shift: np.ndarray, turn: np.ndarray
) -> bool:
  """Moves the grip site by inverse kinematics. False if the arm cannot."""
  model, data = editor.model, editor.data
  site = data.site(scene.GRIP_SITE)
  mujoco.mj_kinematics(model, data)
  position, axes = site.xpos + shift, (turn @ site.xmat.reshape(3, 3)).T
  jacobian = np.zeros((6, model.nv))
  for _ in range(_NEWTON_STEPS):
    mujoco.mj_kinematics(model, data)
    misalignment = np.cross(site.xmat.reshape(3, 3).T, axes).sum(axis=0) / 2
    error = np.concatenate([position - site.xpos, misalignment])
    if np.abs(error).max() < _POSE_TOLERANCE:
      low, high = model.jnt_range[_ARM].T
      return bool(((low < data.qpos[_ARM]) & (data.qpos[_ARM] < high)).all())
    mujoco.mj_comPos(model, data)
    mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], site.id)
    data.qpos[_ARM] += np.linalg.pinv(jacobian[:, _ARM]) @ error
  return False


def _robot_touches(editor: scene_editor.SceneEditor) -> bool:
  touched = {*editor.overlapping("arm", 0), *editor.overlapping("gripper", 0)}
  return bool(touched - scene.ROBOT_PARTS.keys())
