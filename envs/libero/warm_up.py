"""Warms up on our own engine, for tasks that have no recorded starts.

LIBERO's initial states are not at rest, and where they settle depends on the
version of MuJoCo. So these starts are not the original's.
"""

import mujoco
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.physics import mujoco_engine

_STEPS = 10
_IDLE_ACTION = np.array([0.0] * 6 + [-1.0])


class WarmUp:
  """Settles the initial states of one scene.

  Attributes:
    editor: The same scene, for placing objects.
  """

  def __init__(self, assembly: mjcf.Assembly, layout: mjcf.Layout):
    self._assembly = assembly
    self._layout = layout
    self._physics_scene = scene.compile_physics(assembly, layout)
    self.editor = scene_editor.SceneEditor(self._physics_scene, layout)

  def run(
    self,
    init_state: np.ndarray,
    pos: np.ndarray,
    quat: np.ndarray,
    posture: np.ndarray = controller.HOME_POSTURE,
  ) -> engine.Start:
    """Returns where a row of an init file comes to rest.

    Args:
      init_state: Time, qpos and qvel.
      pos: The fixtures' positions, which the row does not hold.
      quat: Their orientations.
      posture: The arm's joints at the reset, before the row was loaded.
    """
    model = self._physics_scene.model
    if init_state.size != 1 + model.nq + model.nv:
      raise errors.UserError(
        f"An initial state has {init_state.size} values, but its scene needs "
        f"{1 + model.nq + model.nv}. Run `vlatrace doctor` to check the files."
      )
    qpos, qvel = np.split(init_state[1:], [model.nq])
    home = self._grip_pose(posture)
    simulation = mujoco_engine.MujocoEngine(self._physics_scene, 1)
    fingers, half_open = qpos[controller.FINGERS], np.zeros(2)
    simulation.reset(
      0,
      engine.Start(
        qpos=qpos,
        qvel=qvel,
        seen_qpos=qpos,
        seen_fingers=fingers,
        fixture_pos=pos,
        fixture_quat=quat,
        gripper=half_open,
        goal_rotation=home.rotation,
      ),
      rest_posture=posture,
    )
    actions = np.tile(_IDLE_ACTION, (_STEPS, 1, 1))
    # The original's controller has not seen the loaded state yet, so its first
    # goal is the home position.
    offset = home.position - self._grip_pose(qpos).position
    actions[0, 0, :3] = offset / controller.METRES_PER_UNIT
    for action in actions:
      result = simulation.step(np.array([0]), action)
    # A diverged warm-up gives a start that diverges at once, and so an `error`.
    nan_if_diverged = np.nan if result.diverged[0] else 1.0
    return engine.Start(
      qpos=result.qpos[0],
      qvel=result.qvel[0] * nan_if_diverged,
      seen_qpos=result.seen_qpos[0],
      seen_fingers=result.seen_fingers[0],
      fixture_pos=pos,
      fixture_quat=quat,
      gripper=result.gripper[0],
      goal_rotation=home.rotation,
    )

  def _grip_pose(self, qpos: np.ndarray) -> controller.Goal:
    data = mujoco.MjData(self._physics_scene.arm)
    data.qpos[: controller.ARM_JOINTS] = qpos[: controller.ARM_JOINTS]
    mujoco.mj_kinematics(self._physics_scene.arm, data)
    site = data.site(scene.GRIP_SITE)
    return controller.Goal(site.xpos.copy(), site.xmat.reshape(3, 3).copy())

  def place_fixtures(
    self, problem: bddl.Problem, rng: np.random.RandomState
  ) -> tuple[np.ndarray, np.ndarray]:
    """Draws the fixtures' positions and orientations."""
    arena = self._layout.arena
    places = {fact[1]: fact[2] for fact in problem.initial if fact[0] == "on"}
    poses = np.zeros((len(self._layout.fixtures), 7))
    for pose, (name, _) in zip(poses, self._layout.fixtures, strict=True):
      if name not in places:  # As in the original, it stays where it was built.
        body = self._physics_scene.model.body(scene.root_body(name))
        pose[:] = *body.pos, *body.quat
        continue
      region = problem.regions.get(places[name])
      if region is None or not region.rectangles:
        raise problem.error(name, f"{name} is on no region with :ranges")
      rectangle = region.rectangles[rng.randint(len(region.rectangles))]
      pose[:2] = rng.uniform(rectangle[:2], rectangle[2:]) + arena.origin
      pose[2] = arena.fixture_height - self._assembly.lowest_marker[name]
      yaw = rng.uniform(min(region.yaw), max(region.yaw))
      pose[3:] = np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
    return poses[:, :3], poses[:, 3:]
