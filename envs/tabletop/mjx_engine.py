"""The tabletop on MJX's JAX backend, which runs on any device."""

import functools

import jax
from mujoco import mjx

from vlatrace_jax.envs.tabletop import blocks
from vlatrace_jax.envs.tabletop import physics
from vlatrace_jax.envs.tabletop import scene


@functools.cache
def blank() -> tuple[mjx.Model, mjx.Data]:
  """Returns the scene, and data whose every field is yet to be computed."""
  with jax.ensure_compile_time_eval():
    model = scene.model()
    return mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")


def simulate(
  motion: physics.Motion, controls: jax.Array, going: jax.Array
) -> physics.Motion:
  """Implements `physics.Simulate` in single precision."""
  # An accelerator would otherwise round the solver's operands to about 10 bits.
  with jax.default_matmul_precision("highest"):
    return blocks.map_wanted(_simulate_one, going, motion, controls)


advance = jax.jit(functools.partial(physics.advance, simulate))


def _simulate_one(
  motion: physics.Motion, controls: jax.Array
) -> physics.Motion:
  model, data = blank()

  # Carrying only the motion keeps a batch's contacts out of memory.
  def substep(motion: physics.Motion, _: None) -> tuple[physics.Motion, None]:
    new = mjx.step(model, data.replace(ctrl=controls, **motion._asdict()))
    return physics.Motion(new.qpos, new.qvel, new.qacc_warmstart), None

  return jax.lax.scan(substep, motion, length=scene.SUBSTEPS)[0]
