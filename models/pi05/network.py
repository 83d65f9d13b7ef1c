"""π0.5's network: PaliGemma, the action expert and flow sampling.

The sequence is each camera's patches, the padded prompt, then the actions.
openpi also carries masked cameras and 200 text slots. Neither is ever
attended to or counted in positions, so leaving them out changes nothing.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any, ClassVar, NamedTuple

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
from vlatrace_jax.models import vit

CAMERAS = ("main", "wrist")
FLOW_STEPS = 10

# A third image is masked as padding, like openpi's absent camera.
_LIBERO_ROLES = (*tokens.camera_roles(CAMERAS), tokens.Role.PADDING)
_SHORTEST_PERIOD, _LONGEST_PERIOD = 4e-3, 4.0


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes. The expert shares the language model's depth and heads.

  PaliGemma alone, which only encodes, has an `expert_width` of 0.
  """

  family: ClassVar[str] = "pi05"
  # The roles of the expert's tokens that come before the actions.
  state_roles: ClassVar[tuple[tokens.Role, ...]] = ()

  vision: vit.Config
  language: decoder.Config
  expert_width: int
  expert_mlp_width: int
  vocabulary: int
  action_width: int
  # The ranks of the expert's LoRA adapters, in attention and the MLP.
  expert_ranks: tuple[int, int] = (0, 0)
  # Whether time is embedded in double precision, as lerobot does it.
  exact_time: bool = False

  def build(self, rngs: nnx.Rngs) -> "Network":
    """Returns a network of these sizes."""
    return Network(self, rngs=rngs)


FULL_SIZE = Config(
  vit.Config(depth=27, width=1152, heads=16, mlp_width=4304, patch=14, grid=16),
  decoder.Config(
    depth=18, width=2048, heads=8, key_heads=1, head_width=256, mlp_width=16384
  ),
  expert_width=1024,
  expert_mlp_width=4096,
  vocabulary=257_152,
  action_width=32,
)


class Context(NamedTuple):
  """The prefix, as the action expert sees it.

  Attributes:
    cache: Each layer's keys and values.
    roles: `[tokens]`.
    state: The robot's, if the expert reads it.
  """

  cache: decoder.Cache
  roles: jax.Array
  state: Any = None


class Moment(NamedTuple):
  """All that the expert takes from one time of the flow.

  Attributes:
    time: From 1, which is noise, to 0.
    conditioning: Its embedding, `[expert_width]`.
    modulations: Those of the two norms, `[layers, 3 * expert_width]` each, if
      they are adaptive.
  """

  time: jax.Array
  conditioning: jax.Array
  modulations: tuple[Any, Any]


class Network(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    width, expert = config.language.width, config.expert_width
    self.vision = vit.Vit(config.vision, rngs=rngs)
    self.projector = layers.Dense((config.vision.width,), (width,), rngs=rngs)
    self.embedding = layers.normal(rngs, (config.vocabulary, width), width)
    self.language = decoder.Blocks(config.language, adaptive=False, rngs=rngs)
    self.language_norm = decoder.Norm(width)
    if not expert:
      return
    expert_config = dataclasses.replace(
      config.language,
      width=expert,
      mlp_width=config.expert_mlp_width,
      attention_rank=config.expert_ranks[0],
      mlp_rank=config.expert_ranks[1],
    )
    self._add_expert(expert_config, rngs)
    self.action_in = layers.Dense((config.action_width,), (expert,), rngs=rngs)
    self.action_out = layers.Dense((expert,), (config.action_width,), rngs=rngs)

  def _add_expert(self, blocks: decoder.Config, rngs: nnx.Rngs) -> None:
    """Adds the expert's layers, and what tells them the time."""
    width = blocks.width
    self.expert = decoder.Blocks(blocks, adaptive=True, rngs=rngs)
    self.expert_norm: Any = decoder.AdaptiveNorm(width, rngs=rngs)
    self.time_in = layers.Dense((width,), (width,), rngs=rngs)
    self.time_out = layers.Dense((width,), (width,), rngs=rngs)

  def encode(
    self,
    inputs: policy.Inputs,
    hooks: sites.Hooks,
    camera_roles: Sequence[tokens.Role] = _LIBERO_ROLES,
  ) -> tuple[Context, policy.Record]:
    """Runs the prefix. See `Policy.encode`."""
    patches = self.projector(jax.vmap(self.vision)(pixels(inputs.images)))
    width = self.config.language.width
    words = precision.read(self.embedding[...][inputs.token_ids])
    embedded = jnp.concat(
      [patches.reshape(-1, width), words.astype(jnp.float32) * width**0.5]
    )
    roles = prefix_roles(self.config, inputs, camera_roles)
    real = roles != tokens.Role.PADDING
    prefix = transformer.Tokens(
      roles=roles,
      edges=real[:, None] & real,
      stacks={"prefix": transformer.EVERY_TOKEN},
      prompt_queries=slice(-len(words), None),
    )
    last, cache, record = transformer.run(
      self.language, embedded, prefix, hooks, positions=jnp.cumsum(real) - 1
    )
    if hooks.taps.hidden:
      record["final"] = self.language_norm(last)[0]
    return Context(cache, roles, inputs.state), record

  def moment(self, time: jax.Array) -> Moment:
    """Computes what depends on the flow's time alone."""
    hidden = jax.nn.silu(self.time_in(self._waves(time)))
    conditioning = jax.nn.silu(self.time_out(hidden))
    return Moment(time, conditioning, self.expert.modulate(conditioning))

  def velocity(
    self,
    context: Context,
    actions: jax.Array,
    moment: Moment,
    hooks: sites.Hooks,
    step: transformer.Position | None = None,
  ) -> tuple[jax.Array, policy.Record]:
    """Predicts the flow at noisy `actions`, `[horizon, action_width]`."""
    own = np.array(suffix_roles(self.config, horizon=len(actions)), np.int32)
    roles = jnp.concat([context.roles, own])
    of_actions = slice(len(self.config.state_roles), None)
    real = roles != tokens.Role.PADDING
    if hooks.blocked_tokens is not None:
      chex.assert_shape(hooks.blocked_tokens, (None, len(roles), len(roles)))
    edges = jnp.broadcast_to(real, (len(own), len(roles)))
    if self.config.state_roles:  # Only actions attend to actions.
      is_action = roles == tokens.Role.ACTION
      edges &= is_action[-len(own) :, None] | ~is_action
    suffix = transformer.Tokens(
      roles=roles,
      edges=edges,
      stacks={"action": transformer.EVERY_TOKEN},
      action_queries=of_actions,
    )
    last, _, record = transformer.run(
      self.expert,
      self._embed_suffix(context, actions, moment),
      suffix,
      hooks,
      step=step,
      by_layer={"earlier": (context.cache,), "modulations": moment.modulations},
      positions=(jnp.cumsum(real) - 1)[-len(own) :],
    )
    record.pop("pooled", None)  # That tap is of the prefix.
    final, _ = self.expert_norm(last, self._final_modulation(moment))
    if hooks.taps.hidden:
      record |= {
        "final": final,
        "time": moment.time,
        "conditioning": moment.conditioning,
        "noisy_actions": actions,
      }
    return self.action_out(final[of_actions]), record

  def decode(
    self, context: Context, noise: jax.Array, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Follows the flow from noise to actions. See `Policy.decode`."""
    stride = np.float32(-1 / FLOW_STEPS)
    # Summed in float32, as openpi does: the embedding magnifies the rounding.
    times = np.cumsum([1] + [stride] * (FLOW_STEPS - 1), dtype=np.float32)

    def euler_step(x: jax.Array, given: Any) -> tuple[jax.Array, policy.Record]:
      moment, index = given
      step = transformer.Position(index, FLOW_STEPS)
      velocity, record = self.velocity(context, x, moment, hooks, step)
      return x + stride * velocity, record

    # The adaptive norms hold a quarter of the expert's weights. Computing all
    # steps' modulations together reads those weights once, not at every step.
    moments = jax.vmap(self.moment)(jnp.asarray(times))
    return jax.lax.scan(euler_step, noise, (moments, jnp.arange(FLOW_STEPS)))

  def _embed_suffix(
    self, context: Context, actions: jax.Array, moment: Moment
  ) -> jax.Array:
    """Returns the expert's tokens before its first layer."""
    return self.action_in(actions)

  def _final_modulation(self, moment: Moment) -> Any:
    return self.expert_norm.modulation(moment.conditioning)

  def _waves(self, time: jax.Array) -> jax.Array:
    # In float32 and in openpi's order. Angles reach 1,570 radians, so exact
    # periods would be 1e-4 away from those that the model was trained with.
    fractions = jnp.linspace(0.0, 1.0, self.config.expert_width // 2)
    periods = (
      _SHORTEST_PERIOD * (_LONGEST_PERIOD / _SHORTEST_PERIOD) ** fractions
    )
    angles = time * jax.lax.optimization_barrier(1.0 / periods * 2 * jnp.pi)
    waves = jnp.concat([jnp.sin(angles), jnp.cos(angles)])
    if self.config.exact_time:
      step = jnp.round((1 - time) * FLOW_STEPS).astype(int)
      waves = jnp.asarray(_exact_waves(len(angles)))[step]
    return waves


def _exact_waves(count: int) -> np.ndarray:
  """Returns each flow step's sines and cosines, computed on the host."""
  times = (1 - np.arange(FLOW_STEPS) / FLOW_STEPS).astype(np.float32)
  periods = np.geomspace(_SHORTEST_PERIOD, _LONGEST_PERIOD, count)
  angles = 2 * np.pi / periods * times[:, None]
  return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)


def pixels(images: jax.Array) -> jax.Array:
  """Scales RGB from [0, 255] to [-1, 1]."""
  return images.astype(jnp.float32) / 255 * 2 - 1


def prefix_roles(
  config: Config,
  inputs: policy.Inputs,
  camera_roles: Sequence[tokens.Role] = _LIBERO_ROLES,
) -> jax.Array:
  """Returns the role of every token that PaliGemma reads."""
  cameras = camera_roles[: len(inputs.images)]
  return jnp.concat(
    [np.repeat(cameras, config.vision.grid**2), inputs.text_roles]
  )


def suffix_roles(config: Config, *, horizon: int) -> list[tokens.Role]:
  """Returns the role of each of the expert's tokens."""
  return [*config.state_roles, *[tokens.Role.ACTION] * horizon]
