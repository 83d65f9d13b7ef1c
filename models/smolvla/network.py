"""SmolVLA's network: the backbone, the action expert and flow sampling.

The expert has a layer beside each of the backbone's, of one of three kinds. All
are held in one stack, with zeros for the weights that a kind lacks.
"""

import dataclasses
import enum
from typing import Any

import chex
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer
from vlatrace_jax.models import unstacked
from vlatrace_jax.models.smolvla import backbone as backbone_lib


class Kind(enum.Enum):
  """What an action reads in one layer of the expert."""

  SELF = "the prefix, itself and earlier actions"
  CROSS = "the prefix only, through the expert's own projections"
  ABSENT = "nothing: the expert has fewer layers, and passes this one by"


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes, and the flow's settings.

  Attributes:
    backbone: Its heads are the expert's too.
    expert_width: Of an action's token.
    expert_mlp_width: Of the expert's hidden layers.
    kinds: One for each layer of the backbone.
    action_width: The padded action's.
    steps: Euler steps from noise to actions.
    periods: The shortest and the longest in the time's embedding.
  """

  backbone: backbone_lib.Config
  expert_width: int
  expert_mlp_width: int
  kinds: tuple[Kind, ...]
  action_width: int
  steps: int = 10
  periods: tuple[float, float] = (4e-3, 4.0)

  @property
  def expert(self) -> decoder.Config:
    """The sizes of the expert's stack."""
    return dataclasses.replace(
      self.backbone.language,
      width=self.expert_width,
      mlp_width=self.expert_mlp_width,
    )

  def is_of_kind(self, kind: Kind) -> np.ndarray:
    """Returns a boolean for each layer."""
    return np.array([own is kind for own in self.kinds])


class Network(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    expert, width = config.expert, config.expert_width
    self.backbone = backbone_lib.Backbone(config.backbone, rngs=rngs)
    self.expert = decoder.Blocks(expert, adaptive=False, rngs=rngs)
    self.expert_norm = decoder.Norm(width, epsilon=expert.epsilon)
    if crossing := config.kinds.count(Kind.CROSS):
      keys = expert.key_heads * expert.head_width
      self.cross = layers.normal(rngs, (crossing, 2, keys, keys), keys)
    self.action_in = layers.Dense((config.action_width,), (width,), rngs=rngs)
    self.time_in = layers.Dense((2 * width,), (width,), rngs=rngs)
    self.time_out = layers.Dense((width,), (width,), rngs=rngs)
    self.action_out = layers.Dense((width,), (config.action_width,), rngs=rngs)

  def encode(
    self, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[backbone_lib.Context, policy.Record]:
    """Runs the prefix. See `Policy.encode`."""
    return self.backbone.encode(inputs, hooks)

  def decode(
    self, context: backbone_lib.Context, noise: jax.Array, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Follows the flow from noise to actions. See `Policy.decode`."""
    steps, horizon = self.config.steps, len(noise)
    suffix = self._action_tokens(context.roles, horizon)
    if hooks.blocked_tokens is not None:
      size = len(suffix.roles)
      chex.assert_shape(hooks.blocked_tokens, (None, size, size))
    # Cross-attention counts the actions from 0, and not from the prefix's end.
    prefix_length = jnp.sum(context.roles != tokens.Role.PADDING)
    first = jnp.where(self.config.is_of_kind(Kind.CROSS), 0, prefix_length)
    by_layer = {
      "earlier": (self._as_the_expert_reads(context.cache),),
      "positions": first[:, None] + jnp.arange(horizon),
    }

    def euler_step(x: jax.Array, given: Any) -> tuple[jax.Array, policy.Record]:
      waves, index = given
      last, _, record = transformer.run(
        self.expert,
        self._embed(x, waves),
        suffix,
        hooks,
        step=transformer.Position(index, steps),
        by_layer=by_layer,
      )
      record.pop("pooled", None)  # That tap is of the prefix.
      final, _ = self.expert_norm(last)
      velocity = self.action_out(final)
      if hooks.taps.hidden:
        record |= {"final": final, "noisy_actions": x, "velocity": velocity}
      return x - velocity / steps, record

    given = (_time_waves(self.config), jnp.arange(steps))
    return jax.lax.scan(euler_step, noise, given)

  def _action_tokens(
    self, prefix_roles: jax.Array, horizon: int
  ) -> transformer.Tokens:
    roles = jnp.concat([prefix_roles, jnp.full(horizon, tokens.Role.ACTION)])
    up_to_itself = np.tri(horizon, len(roles), len(prefix_roles), dtype=bool)
    is_prefix = np.arange(len(roles)) < len(prefix_roles)
    keys_by_layer = self.config.is_of_kind(Kind.SELF)[:, None] | (
      self.config.is_of_kind(Kind.CROSS)[:, None] & is_prefix
    )
    return transformer.Tokens(
      roles=roles,
      edges=(roles != tokens.Role.PADDING) & up_to_itself,
      stacks={"action": transformer.EVERY_TOKEN},
      action_queries=transformer.EVERY_TOKEN,
      keys_by_layer=jnp.asarray(keys_by_layer),
    )

  def _as_the_expert_reads(self, cache: decoder.Cache) -> decoder.Cache:
    """Projects the layers of cross-attention, once for all steps.

    As in lerobot, the keys are already rotated, and are not rotated again.

    Args:
      cache: The backbone's.

    Returns:
      A cache of the same shape.
    """
    crossing = np.flatnonzero(self.config.is_of_kind(Kind.CROSS))
    if not len(crossing):
      return cache

    def project(held: Any, part: int) -> Any:
      stored = held[...]
      chosen = stored[crossing]
      flat = chosen.reshape(*chosen.shape[:2], -1)
      projected = precision.einsum("lti,lio->lto", flat, self.cross[:, part])
      projected = projected.reshape(chosen.shape).astype(stored.dtype)
      stored = stored.at[crossing].set(projected)
      return unstacked.Unstacked.of(stored) if unstacked.is_in(held) else stored

    return decoder.Cache(project(cache.keys, 0), project(cache.values, 1))

  def _embed(self, actions: jax.Array, waves: jax.Array) -> jax.Array:
    """Joins each noisy action with the time, `[horizon, expert_width]`."""
    embedded = self.action_in(actions)
    joined = jnp.hstack([embedded, jnp.broadcast_to(waves, embedded.shape)])
    return self.time_out(jax.nn.silu(self.time_in(joined)))


def _time_waves(config: Config) -> np.ndarray:
  """Returns each step's sines and cosines, `[steps, expert_width]`."""
  # As in lerobot, the time is rounded to float32 and the angles are not.
  times = np.float32(1 + np.arange(config.steps) * (-1 / config.steps))
  periods = np.geomspace(*config.periods, config.expert_width // 2)
  angles = np.outer(times, 2 * np.pi / periods)
  return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
