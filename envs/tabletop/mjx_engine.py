"""The tabletop on MJX's JAX backend, which runs on any device."""

import contextlib
import functools
import io

import jax
import jax.numpy as jnp

from vlatrace_jax import devices
from vlatrace_jax.envs.tabletop import blocks
from vlatrace_jax.envs.tabletop import physics
from vlatrace_jax.envs.tabletop import scene

# MJX prints a complaint when Warp is missing, though nothing here needs it.
with contextlib.redirect_stdout(io.StringIO()):
  from mujoco import mjx


@functools.cache
def _blank() -> tuple[mjx.Model, mjx.Data]:
  """Returns the scene, and data whose every field is yet to be computed."""
  with jax.ensure_compile_time_eval():
    # MJX's default is the first host's device.
    given = (scene.model(), jax.local_devices()[0])
    return mjx.put_model(*given, impl="jax"), mjx.make_data(*given, impl="jax")


def simulate(
  motion: physics.Motion, controls: jax.Array, active: jax.Array
) -> physics.Motion:
  """Implements `physics.Simulate` in single precision."""
  # An accelerator would otherwise round the solver's operands to about 10 bits.
  with jax.default_matmul_precision("highest"):
    return blocks.map_wanted(_simulate_one, active, motion, controls)


advance = jax.jit(
  devices.over_rows(functools.partial(physics.advance, simulate))
)


def _simulate_one(
  motion: physics.Motion, controls: jax.Array
) -> physics.Motion:
  model, data = _blank()

  # Carrying only the motion keeps a batch's contacts out of memory.
  def substep(motion: physics.Motion, _: None) -> tuple[physics.Motion, None]:
    new = mjx.step(model, data.replace(ctrl=controls, **motion._asdict()))
    moved = physics.Motion(new.qpos, new.qvel, new.qacc_warmstart)
    # A user's `jax_enable_x64` would widen them.
    return jax.tree.map(jnp.float32, moved), None

  return jax.lax.scan(substep, motion, length=scene.SUBSTEPS)[0]
