"""X-VLA's network: Florence-2's encoder, and an action transformer.

The action transformer's sequence is the actions, the encoder's outputs, the
other views, then the soft prompts. All attend to all, so it runs whole at every
denoising step.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer
from vlatrace_jax.models import vit
from vlatrace_jax.models.xvla import davit
from vlatrace_jax.models.xvla import florence

Role = tokens.Role

CAMERAS = ("main", "wrist")
_CAMERA_ROLES = tokens.camera_roles(CAMERAS)
# For each of two arms: a position, two columns of a rotation, and the gripper.
ACTION_WIDTH = 20
_IS_GRIPPER = np.arange(ACTION_WIDTH) % 10 == 9
_LONGEST_PERIOD = 100


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes. Only one domain's weights are held.

  Attributes:
    florence: The VLM's.
    actor: The action transformer's layers.
    positions: Rows of its position table.
    soft_prompts: How many tokens a domain has.
    time_width: Of the time's embedding.
    state_width: Of the state, or 0 if it is not read.
    views: Cameras, and empty views after them.
    steps: Of denoising.
    has_grippers: Whether an action is two arms' poses and grippers, which are
      classified. Otherwise all its values are alike.
  """

  florence: florence.Config
  actor: vit.BlocksConfig
  positions: int
  soft_prompts: int
  time_width: int
  state_width: int
  views: int
  steps: int
  has_grippers: bool = True


class Context(NamedTuple):
  """What does not change while denoising.

  Attributes:
    tokens: The encoder's outputs and the other views, projected.
    roles: Theirs.
    state: The robot's.
  """

  tokens: jax.Array
  roles: jax.Array
  state: jax.Array


class Network(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    encoded, width = (config.florence.encoder.width,), config.actor.width
    given = ACTION_WIDTH + config.state_width + config.time_width
    self.florence = florence.Florence(config.florence, rngs=rngs)
    self.encoded_in = layers.Dense(encoded, (width,), rngs=rngs)
    self.views_in = layers.Dense(encoded, (width,), rngs=rngs)
    self.action_in = layers.Dense((given,), (width,), rngs=rngs)
    self.positions = layers.normal(rngs, (1, config.positions, width), width)
    self.soft_prompts = layers.normal(rngs, (config.soft_prompts, width), width)
    self.actor = vit.Blocks(config.actor, rngs=rngs)
    self.actor_norm = layers.LayerNorm(width, epsilon=davit.EPSILON)
    self.action_out = layers.Dense((width,), (ACTION_WIDTH,), rngs=rngs)

  def encode(
    self,
    inputs: policy.Inputs,
    hooks: sites.Hooks,
    camera_roles: Sequence[Role] = _CAMERA_ROLES,
  ) -> tuple[Context, policy.Record]:
    """Runs vision and the encoder, to which the token mask applies here."""
    main, *others = views = jax.vmap(self.florence.see)(inputs.images)
    in_encoder = knockout_lib.Knockout(hooks.knockout.encoder)
    encoded, record = self.florence.read(
      main, inputs, hooks.replace(knockout=in_encoder), camera_roles[0]
    )
    if hooks.taps.hidden:
      record["views"] = views
    others += [jnp.zeros_like(main)] * (self.config.views - len(views))
    projected = [self.encoded_in(encoded)]
    if others:
      projected.append(self.views_in(jnp.concat(others)))
    roles = context_roles(self.config, inputs, camera_roles)
    return Context(jnp.concat(projected), roles, inputs.state), record

  def decode(
    self, context: Context, noise: jax.Array, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Predicts the clean actions again and again, with ever less noise."""
    config, horizon = self.config, len(noise)
    roles = all_roles(config, context.roles, horizon)
    is_gripper = _IS_GRIPPER & config.has_grippers
    half = config.time_width // 2
    rates = np.float32(_LONGEST_PERIOD) ** -(np.arange(half, dtype="f4") / half)
    soft_prompts = precision.read(self.soft_prompts).astype(jnp.float32)

    def denoise(clean: jax.Array, step: Any) -> tuple[jax.Array, policy.Record]:
      time, index = step
      noisy = jnp.where(is_gripper, 0, time * noise + (1 - time) * clean)
      shared = [context.state, jnp.cos(time * rates), jnp.sin(time * rates)]
      given = jnp.concat(
        [noisy, jnp.tile(jnp.concat(shared), (horizon, 1))], axis=1
      )
      x = jnp.concat([self.action_in(given), context.tokens])
      x = jnp.concat([x + self.positions[0, : len(x)], soft_prompts])
      last, record = florence.run_blocks(
        self.actor,
        x,
        roles,
        hooks,
        stack="action",
        step=transformer.Position(index, config.steps),
        action_queries=slice(horizon),
      )
      clean = self.action_out(self.actor_norm(last[:horizon]))
      if hooks.taps.hidden:
        record["prediction"] = clean
      return clean, record

    times = np.arange(config.steps, 0, -1, dtype=np.float32) / config.steps
    steps = (jnp.asarray(times), jnp.arange(config.steps))
    clean, record = jax.lax.scan(denoise, jnp.zeros_like(noise), steps)
    return jnp.where(is_gripper, jax.nn.sigmoid(clean), clean), record


def context_roles(
  config: Config, inputs: policy.Inputs, camera_roles: Sequence[Role]
) -> jax.Array:
  """Returns the roles of the encoder's tokens and of the other views."""
  count = config.florence.view_tokens(inputs.images.shape[1])
  first, *others = camera_roles
  others += [Role.EMPTY_IMAGE] * (config.views - len(camera_roles))
  encoded = florence.encoder_roles(count, inputs.text_roles, first)
  return jnp.concat([encoded, np.array(others, np.int32).repeat(count)])


def all_roles(config: Config, of_context: jax.Array, horizon: int) -> jax.Array:
  """Returns the role of each of the action transformer's tokens."""
  soft = np.full(config.soft_prompts, Role.SOFT_PROMPT)
  return jnp.concat([np.full(horizon, Role.ACTION), of_context, soft])
