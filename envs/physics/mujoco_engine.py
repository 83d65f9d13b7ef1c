"""MuJoCo's C engine on a thread pool, with the controller in NumPy."""

from collections.abc import Callable

import mujoco
from mujoco import batch as mujoco_batch
import numpy as np

from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.system import host

_ARM = slice(controller.ARM_JOINTS)
_BEFORE_FORCES = mujoco.mjtStage.mjSTAGE_VEL
_NOTHING = mujoco.mjtStage.mjSTAGE_NONE


class MujocoEngine:
  """Implements `engine.Engine` in double precision."""

  def __init__(self, scene: engine.PhysicsScene, slots: int):
    self._fixtures, self._absolute = list(scene.fixtures), scene.absolute
    self._site = scene.model.site(scene.grip_site).id
    self._mass_entries = _mass_entries(scene.model)
    # Persistent, so that a step continues from the stages run for the
    # controller instead of repeating them.
    self._batch = mujoco_batch.Batch(
      scene.model, slots, nthread=min(slots, host.cores()), persistent=True
    )
    outputs = "site_xpos site_xmat xanchor xaxis M qfrc_bias xpos sensordata"
    self._field = {
      name: self._batch.bind(name)
      for name in ("qpos", "qvel", "ctrl", *outputs.split())
    }
    self._body_pos = self._batch.expand("body_pos")
    self._body_quat = self._batch.expand("body_quat")
    self._gripper = np.zeros((slots, 2))
    self._goal_rotation = np.zeros((slots, 3, 3))
    self._rest_posture = np.zeros((slots, controller.ARM_JOINTS))

  def reset(
    self,
    slot: int,
    start: engine.Start,
    rest_posture: np.ndarray = controller.HOME_POSTURE,
  ) -> None:
    """Puts a slot at a start. See `controller.torques` for the posture."""
    self._rest_posture[slot] = rest_posture
    self._body_pos[slot, self._fixtures] = start.fixture_pos
    self._body_quat[slot, self._fixtures] = start.fixture_quat
    self._batch.reset([slot], stage=_NOTHING)
    self._field["qpos"][slot] = start.qpos
    self._field["qvel"][slot] = start.qvel
    self._gripper[slot] = start.gripper
    self._goal_rotation[slot] = start.goal_rotation

  def step(self, slots: np.ndarray, actions: np.ndarray) -> engine.StepResult:
    """Executes one action in each of the slots."""
    field = self._field
    failed: set[int] = set()

    def call(function: Callable[..., None], stage: mujoco.mjtStage) -> None:
      try:
        function(slots, stage=stage)
      except mujoco_batch.SimulationError as error:
        failed.update(error.ids.tolist())

    call(self._batch.forward, _BEFORE_FORCES)
    actions = np.asarray(actions, np.float64)
    gripper, rest_posture = self._gripper[slots], self._rest_posture[slots]
    arm = self._arm(slots)
    goal = controller.set_goal(
      arm, actions, self._goal_rotation[slots], absolute=self._absolute
    )
    for substep in range(engine.SUBSTEPS):
      if substep == engine.POSES_SEEN_AFTER:
        seen_qpos = field["qpos"][slots]
      if substep == engine.FINGERS_SEEN_AFTER:
        seen_fingers = field["qpos"][slots, controller.FINGERS]
      gripper = controller.move_gripper(gripper, actions)
      # A slot that ran out of memory may have no mass matrix to solve with.
      valid = ~np.isin(slots, list(failed)) if failed else slice(None)
      field["ctrl"][slots[valid]] = controller.controls(
        controller.Arm(*(values[valid] for values in arm)),
        controller.Goal(*(values[valid] for values in goal)),
        gripper[valid],
        rest_posture[valid],
      )
      if substep < engine.SUBSTEPS - 1:
        call(self._batch.step, _BEFORE_FORCES)
        arm = self._arm(slots)
      else:
        # Goals are tested on the poses and contacts from before this substep.
        call(self._batch.step, _NOTHING)
    self._gripper[slots] = gripper
    self._goal_rotation[slots] = goal.rotation

    # On a bad number MuJoCo warns, resets the scene and carries on.
    warned = self._batch.warning[slots].reshape(len(slots), -1).any(axis=1)
    return engine.StepResult(
      qpos=field["qpos"][slots],
      qvel=field["qvel"][slots],
      gripper=gripper,
      seen_qpos=seen_qpos,
      seen_fingers=seen_fingers,
      body_pos=field["xpos"][slots],
      site_pos=field["site_xpos"][slots],
      site_rotation=field["site_xmat"][slots].reshape(len(slots), -1, 3, 3),
      sensors=field["sensordata"][slots],
      diverged=warned | np.isin(slots, list(failed)),
    )

  def _arm(self, slots: np.ndarray) -> controller.Arm:
    field = self._field
    return controller.Arm(
      position=field["site_xpos"][slots, self._site],
      rotation=field["site_xmat"][slots, self._site].reshape(-1, 3, 3),
      anchors=field["xanchor"][slots, _ARM],
      axes=field["xaxis"][slots, _ARM],
      mass=field["M"][slots[:, None, None], self._mass_entries],
      bias=field["qfrc_bias"][slots, _ARM],
      angles=field["qpos"][slots, _ARM],
      speeds=field["qvel"][slots, _ARM],
    )


def _mass_entries(model: mujoco.MjModel) -> np.ndarray:
  """Returns where the arm's 7 x 7 block lies in the sparse mass matrix."""
  # Along a chain, each row of the stored lower triangle is full.
  rows, columns = np.indices((controller.ARM_JOINTS,) * 2)
  return model.M_rowadr[np.maximum(rows, columns)] + np.minimum(rows, columns)
