"""MJX's JAX backend, with a whole action in one program for any device."""

from collections.abc import Callable
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax.envs.physics import collisions
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.physics import mjx_step

_ARM = slice(controller.ARM_JOINTS)
_CAPACITY = collisions.Capacity()


class State(NamedTuple):
  """All that one slot carries from action to action."""

  qpos: Any
  qvel: Any
  warmstart: Any
  gripper: Any
  goal_rotation: Any
  fixture_pos: Any
  fixture_quat: Any


class Config(NamedTuple):
  """What shapes the program, besides the scene.

  Attributes:
    site: The grip site's number.
    fixtures: The bodies that a start places.
    absolute: Whether actions are poses to reach, not moves.
    capacity: The sizes of the contacts' buffers.
    together: Whether a device takes its slots at once, as an accelerator does.
      A CPU takes them in turn, and skips the idle ones.
  """

  site: int
  fixtures: tuple[int, ...]
  absolute: bool
  capacity: collisions.Capacity
  together: bool


class MjxEngine:
  """Implements `engine.Engine` in single precision, on all local devices.

  Attributes:
    scene: The first argument of `act`.
    config: Its last.
    state: A row for each slot, and more to give every device as many.
  """

  def __init__(self, scene: engine.PhysicsScene, slots: int):
    with jax.enable_x64(False):
      shared = jax.device_put(mjx_step.prepare(scene.model))
      self.scene, _ = devices.replicate(shared)
    self.config = Config(
      site=scene.model.site(scene.grip_site).id,
      fixtures=scene.fixtures,
      absolute=scene.absolute,
      capacity=_CAPACITY,
      together=jax.default_backend() != "cpu",
    )
    nq, nv, fixtures = scene.model.nq, scene.model.nv, len(scene.fixtures)
    shapes = (nq,), (nv,), (nv,), (2,), (3, 3), (fixtures, 3), (fixtures, 4)
    rows = devices.whole_blocks(slots)
    self.state = State(
      *(np.zeros((rows, *shape), np.float32) for shape in shapes)
    )

  def reset(self, slot: int, start: engine.Start) -> None:
    """Puts a slot at a start."""
    for name, field in self.state._asdict().items():
      field[slot] = 0 if name == "warmstart" else getattr(start, name)

  def step(self, slots: np.ndarray, actions: np.ndarray) -> engine.StepResult:
    """Executes one action in each of the slots."""
    live = np.isin(np.arange(len(self.state.qpos)), slots)
    # An idle row may hold anything, so it repeats the first live one.
    rows = np.zeros(len(live), int)
    rows[slots] = np.arange(len(slots))
    state = State(*(field[slots[rows]] for field in self.state))
    inputs = live, state, np.asarray(actions, np.float32)[rows]
    with jax.enable_x64(False):
      state, result = jax.device_get(
        _compiled()(self.scene, *devices.split_rows(inputs), self.config)
      )
    for field, new in zip(self.state, state, strict=True):
      field[slots] = new[slots]
    return engine.StepResult(*(field[slots] for field in result))


@functools.cache
def _compiled() -> Callable[..., Any]:
  """Returns `act`, with XLA's older CPU code generator where there is one."""
  # The newer one takes twice as long over MJX's unrolled trees.
  options = {"xla_cpu_use_fusion_emitters": False}
  try:
    jax.jit(jnp.negative, compiler_options=options)(0)
  except jax.errors.JaxRuntimeError:
    options = {}
  return jax.jit(act, static_argnames="config", compiler_options=options)


def act(
  scene: mjx_step.SharedModel,
  live: jax.Array,
  states: State,
  actions: jax.Array,
  config: Config,
) -> tuple[State, engine.StepResult]:
  """Executes one action in each row. Only `live` rows' results have meaning."""

  def on_one_device(
    scene: mjx_step.SharedModel, live: jax.Array, *rows: Any
  ) -> Any:
    act_in_slot = jax.jit(functools.partial(_act_in_one_slot, config=config))
    if config.together:
      return jax.vmap(act_in_slot, (None, 0, 0))(scene, *rows)

    def if_live(row: Any) -> Any:
      blank = jax.tree.map(
        jnp.zeros_like, act_in_slot.eval_shape(scene, *row[1:])
      )
      return jax.lax.cond(
        row[0], act_in_slot, lambda *_: blank, scene, *row[1:]
      )

    return jax.lax.map(if_live, (live, *rows))

  # An accelerator would otherwise round the solver's operands to 8 or 10 bits.
  with jax.default_matmul_precision("highest"):
    spread = devices.over_rows(on_one_device, shared=1)
    return spread(scene, live, states, actions)


def _act_in_one_slot(
  scene: mjx_step.SharedModel, state: State, action: jax.Array, config: Config
) -> tuple[State, engine.StepResult]:
  model, fixtures = scene.model, np.array(config.fixtures, int)
  scene = scene._replace(
    model=model.replace(
      body_pos=model.body_pos.at[fixtures].set(state.fixture_pos),
      body_quat=model.body_quat.at[fixtures].set(state.fixture_quat),
    )
  )

  def substep(carry: tuple[State, controller.Goal], first: jax.Array) -> Any:
    state, goal = carry
    data = mjx_step.before_control(scene, state.qpos, state.qvel)
    arm = controller.Arm(
      position=data.site_xpos[config.site],
      rotation=data.site_xmat[config.site],
      anchors=data.xanchor[_ARM],
      axes=data.xaxis[_ARM],
      mass=data._impl.M[_ARM, _ARM],
      bias=data.qfrc_bias[_ARM],
      angles=data.qpos[_ARM],
      speeds=data.qvel[_ARM],
    )
    # Set here, since a second copy of the stages would be slow to compile.
    new = controller.set_goal(
      arm, action, goal.rotation, absolute=config.absolute
    )
    goal = jax.tree.map(functools.partial(jnp.where, first), new, goal)
    gripper = controller.move_gripper(state.gripper, action)
    data = data.replace(ctrl=controller.controls(arm, goal, gripper))
    data, sensors, overflow = mjx_step.after_control(
      scene, data, state.warmstart, config.capacity
    )
    state = state._replace(
      qpos=data.qpos, qvel=data.qvel, warmstart=data.qacc, gripper=gripper
    )
    # The C engine's test of a bad number, which a NaN fails too.
    motion = jnp.concatenate([data.qpos, data.qvel, data.qacc])
    broken = overflow | ~(jnp.abs(motion) < mujoco.mjMAXVAL).all()
    posed = data.xpos, data.site_xpos, data.site_xmat, sensors
    return (state, goal), (data.qpos, broken, posed)

  (state, goal), (qpos, broken, posed) = jax.lax.scan(
    substep,
    (state, controller.Goal(jnp.zeros(3), state.goal_rotation)),
    np.arange(engine.SUBSTEPS) == 0,
  )
  body_pos, site_pos, site_rotation, sensors = (field[-1] for field in posed)
  result = engine.StepResult(
    qpos=state.qpos,
    qvel=state.qvel,
    gripper=state.gripper,
    seen_qpos=qpos[engine.POSES_SEEN_AFTER - 1],
    seen_fingers=qpos[engine.FINGERS_SEEN_AFTER - 1, controller.FINGERS],
    body_pos=body_pos,
    site_pos=site_pos,
    site_rotation=site_rotation,
    sensors=sensors,
    diverged=broken.any(),
  )
  return state._replace(goal_rotation=goal.rotation), result
