"""MJX's Warp backend, with a whole action in one compiled program."""

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax.envs import warp_setup
from vlatrace_jax.envs.physics import arm_dynamics
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine

mjx, mujoco_warp = warp_setup.mjx, warp_setup.mujoco_warp

_CONTACTS_PER_SLOT = 1024
_CONSTRAINTS_PER_SLOT = 2048
# The C engine also carries on when an iterative solver runs out of rounds, and
# a contact sensor that runs out of room has still found a contact.
_FAULTS = int(
  mujoco_warp.OverflowType.ALL
  & ~mujoco_warp.OverflowType.ITERATIONS
  & ~mujoco_warp.OverflowType.LS_ITERATIONS
  & ~mujoco_warp.OverflowType.EPA_HORIZON
  & ~mujoco_warp.OverflowType.CONTACT_MATCH
)


class _State(NamedTuple):
  """All that one slot carries from action to action."""

  qpos: Any
  qvel: Any
  warmstart: Any
  gripper: Any
  goal_rotation: Any


class _Placement(NamedTuple):
  """Where one slot's fixtures stand. Warp never re-poses a static part."""

  body_pos: Any
  body_quat: Any
  geom_xpos: Any
  geom_xquat: Any
  site_xpos: Any
  site_xquat: Any


class _Models(NamedTuple):
  """What all slots share: the scene, blank data for it, and the robot."""

  scene: Any
  blank_scene: Any
  robot: arm_dynamics.Tree


class WarpEngine:
  """Implements `engine.Engine` in single precision."""

  def __init__(self, scene: engine.PhysicsScene, slots: int):
    self._fixtures = list(scene.fixtures)
    self._host_model = copy.copy(scene.model)
    self._host_data = mujoco.MjData(self._host_model)
    self._device = warp_setup.device()
    # Its CUDA graphs stay keyed by address, as by default. Staged ones would
    # keep pointing at the model of the first scene of their shape.
    model = mjx.put_model(scene.model, self._device, impl="warp")
    model = model.tree_replace(
      {
        "opt._impl.warn_overflow": 0,
        "opt._impl.deterministic": _determinism(),
        # A contact sensor sets bit 42 of these, which MJX 4.2 cannot pass as
        # int32. They matter only to energy, delayed and sleeping sensors.
        "_impl.sensor_plain_types": 0,
        "_impl.sensor_maybe_plain_types": 0,
      }
    )
    blank = mjx.make_data(
      scene.model,
      self._device,
      impl="warp",
      naconmax=_CONTACTS_PER_SLOT * slots,
      njmax=_CONSTRAINTS_PER_SLOT,
    )
    robot = arm_dynamics.tree(scene.arm, scene.grip_site)
    self._models = _Models(model, blank, jax.device_put(robot, self._device))
    self._slots, self._absolute = slots, scene.absolute
    self._states: dict[int, _State] = {}
    self._placements: dict[int, _Placement] = {}

  def reset(self, slot: int, start: engine.Start) -> None:
    """Puts a slot at a start."""
    model, data = self._host_model, self._host_data
    model.body_pos[self._fixtures] = start.fixture_pos
    model.body_quat[self._fixtures] = start.fixture_quat
    mujoco.mj_kinematics(model, data)
    placement = _Placement(
      body_pos=model.body_pos,
      body_quat=model.body_quat,
      geom_xpos=data.geom_xpos,
      geom_xquat=_quaternions(data.geom_xmat),
      site_xpos=data.site_xpos,
      site_xquat=_quaternions(data.site_xmat),
    )
    state = _State(
      qpos=start.qpos,
      qvel=start.qvel,
      warmstart=np.zeros(model.nv),
      gripper=start.gripper,
      goal_rotation=start.goal_rotation,
    )
    self._placements[slot], self._states[slot] = jax.tree.map(
      lambda value: np.array(value, np.float32), (placement, state)
    )

  def step(self, slots: np.ndarray, actions: np.ndarray) -> engine.StepResult:
    """Executes one action in each of the slots."""
    # The program has a fixed size, so spare rows repeat the live ones.
    rows = np.arange(self._slots) % len(slots)
    placement, state = jax.tree.map(
      lambda *values: np.stack(values),
      *[(self._placements[slot], self._states[slot]) for slot in slots[rows]],
    )
    inputs = (placement, state, np.asarray(actions, np.float32)[rows])
    devices.finish_launching()
    state, result = jax.device_get(
      _act(
        self._models,
        *jax.device_put(inputs, self._device),
        absolute=self._absolute,
      )
    )
    for row, slot in enumerate(slots):
      self._states[slot] = _State(*(value[row] for value in state))
    return engine.StepResult(*(value[: len(slots)] for value in result))


def _determinism() -> int:
  """Returns the options that fix the order in which a GPU's threads add up."""
  kinds = mujoco_warp.DeterminismType
  return int(kinds.ALL if devices.on_cuda() else kinds.NONE)


def _quaternions(matrices: np.ndarray) -> np.ndarray:
  quaternions = np.zeros((len(matrices), 4))
  for quaternion, matrix in zip(quaternions, matrices, strict=True):
    mujoco.mju_mat2Quat(quaternion, matrix)
  return quaternions


@functools.partial(
  jax.jit,
  static_argnames="absolute",
  # Without autotuning, Triton finds no tiling for a product of `arm_dynamics`.
  compiler_options={"xla_gpu_enable_triton_gemm": False},
)
def _act(
  models: _Models,
  placements: _Placement,
  states: _State,
  actions: jax.Array,
  absolute: bool,
) -> tuple[_State, engine.StepResult]:
  act = functools.partial(_act_in_one_slot, models, absolute=absolute)
  # On a GPU the default would round the controller's products to 10 bits.
  with jax.default_matmul_precision("highest"):
    return jax.vmap(act)(placements, states, actions)


def _act_in_one_slot(
  models: _Models,
  placement: _Placement,
  state: _State,
  action: jax.Array,
  absolute: bool,
) -> tuple[_State, engine.StepResult]:
  model = models.scene.replace(
    body_pos=placement.body_pos, body_quat=placement.body_quat
  )
  data = models.blank_scene.tree_replace(
    {
      "qpos": state.qpos,
      "qvel": state.qvel,
      "qacc_warmstart": state.warmstart,
      "geom_xpos": placement.geom_xpos,
      "_impl.geom_xquat": placement.geom_xquat,
      "site_xpos": placement.site_xpos,
      "_impl.site_xquat": placement.site_xquat,
    }
  )

  def measure(data: Any) -> controller.Arm:
    joints = slice(len(models.robot.armature))
    return arm_dynamics.measure(
      models.robot, data.qpos[joints], data.qvel[joints]
    )

  goal = controller.set_goal(
    measure(data), action, state.goal_rotation, absolute=absolute
  )

  def substep(carry: tuple[Any, jax.Array], _: None) -> tuple[Any, Any]:
    data, gripper = carry
    gripper = controller.move_gripper(gripper, action)
    ctrl = controller.controls(measure(data), goal, gripper)
    return (mjx.step(model, data.replace(ctrl=ctrl)), gripper), data.qpos

  (data, gripper), qpos_before = jax.lax.scan(
    substep, (data, state.gripper), length=engine.SUBSTEPS
  )
  finite = jnp.isfinite(data.qpos).all() & jnp.isfinite(data.qvel).all()
  result = engine.StepResult(
    qpos=data.qpos,
    qvel=data.qvel,
    gripper=gripper,
    seen_qpos=qpos_before[engine.POSES_SEEN_AFTER],
    seen_fingers=qpos_before[engine.FINGERS_SEEN_AFTER, controller.FINGERS],
    body_pos=data.xpos,
    site_pos=data.site_xpos,
    site_rotation=data.site_xmat,
    sensors=data.sensordata,
    diverged=~finite | (data._impl.overflow & _FAULTS != 0),
  )
  state = _State(
    data.qpos, data.qvel, data.qacc_warmstart, gripper, goal.rotation
  )
  return state, result
