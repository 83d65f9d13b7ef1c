"""OpenVLA-OFT's network: one bidirectional pass, and a regression head.

The sequence is BOS, each camera's patches, the state, the rest of the padded
prompt, a placeholder for each value of the chunk, and a stop token.
"""

from collections.abc import Sequence
import dataclasses
from typing import NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import layers
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import film

Role = tokens.Role

_HEAD_BLOCKS = 2


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes.

  Attributes:
    backbone: The VLM's.
    horizon: Actions in a chunk.
    action_width: Values in an action.
    state_width: Values in the state, or 0 if it is not read.
    has_film: Whether the prompt modulates the vision towers.
  """

  backbone: backbone.Config
  horizon: int
  action_width: int
  state_width: int
  has_film: bool = False


class Context(NamedTuple):
  """What the pass leaves for the head.

  Attributes:
    readout: The state that each value is read from, `[values, width]`.
    attention: Those tokens' weights if recorded, `[layers, values, keys]`.
  """

  readout: jax.Array
  attention: jax.Array | None


class _NormedDense(nnx.Module):
  def __init__(self, inputs: int, outputs: int, *stack: int, rngs: nnx.Rngs):
    self.norm = layers.LayerNorm(inputs, stack=stack, epsilon=1e-5)
    self.dense = layers.Dense((inputs,), (outputs,), stack=stack, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    return self.dense(self.norm(x))


class Network(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    self.backbone = backbone.Backbone(config.backbone, rngs=rngs)
    width = config.backbone.language.width
    if config.state_width:
      self.state_in = layers.Dense((config.state_width,), (width,), rngs=rngs)
      self.state_out = layers.Dense((width,), (width,), rngs=rngs)
    if config.has_film:
      self.dino_film = film.Film(config.backbone.dino, width, rngs=rngs)
      self.siglip_film = film.Film(config.backbone.siglip, width, rngs=rngs)
    self.head_in = _NormedDense(config.action_width * width, width, rngs=rngs)
    self.head_blocks = _NormedDense(width, width, _HEAD_BLOCKS, rngs=rngs)
    self.action_out = _NormedDense(width, config.action_width, rngs=rngs)

  def modulations(
    self, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> backbone.Modulations:
    """Returns FiLM's, from the mean of the prompt and the stop token."""
    if not self.config.has_film:
      return None, None
    is_hidden = jnp.asarray(hooks.knockout.blocked)[0, 0, Role.FILM]
    is_read = (inputs.text_roles != Role.PADDING) & ~is_hidden[
      inputs.text_roles
    ]
    ids = jnp.append(inputs.token_ids, backbone.END_TOKEN)
    prompt = self.backbone.embed_words(ids).mean(
      axis=0, where=jnp.append(is_read, True)[:, None]
    )
    return self.dino_film(prompt), self.siglip_film(prompt)

  def encode(
    self,
    inputs: policy.Inputs,
    hooks: sites.Hooks,
    camera_roles: Sequence[Role] = backbone.CAMERA_ROLES,
  ) -> tuple[Context, policy.Record]:
    """Runs the whole sequence, since the prompt attends to the actions too."""
    config = self.config
    prefix = self.backbone.embed(inputs, self.modulations(inputs, hooks))
    values, words = config.horizon * config.action_width, len(inputs.token_ids)
    state = []
    if config.state_width:
      gelu = layers.ACTIVATIONS["exact_gelu"]
      state = [self.state_out(gelu(self.state_in(inputs.state)))[None]]
    embedded = jnp.concat(
      [
        prefix[: 1 - words],
        *state,
        prefix[1 - words :],
        jnp.zeros((values, prefix.shape[1])),
        self.backbone.embed_words(jnp.array([backbone.END_TOKEN])),
      ]
    )
    all_roles = roles(config, inputs, camera_roles)
    # Each value is read from the token before its own placeholder.
    start = len(embedded) - values - 1
    last_word = jnp.sum(all_roles[:start] != Role.PADDING) - 1
    readout = jnp.append(last_word, start + jnp.arange(values - 1))
    final, _, record = self.backbone.run(
      embedded,
      all_roles,
      hooks,
      stacks={"prefix": slice(start), "action": slice(start, None)},
      action_queries=readout,
      prompt_queries=backbone.word_slots(inputs, start),
      outputs=readout,
      causal=False,
    )
    return Context(final, record.pop("attention", None)), record

  def decode(
    self, context: Context, noise: jax.Array, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Applies the head, which has neither noise nor attention of its own."""
    x = jax.nn.relu(
      self.head_in(context.readout.reshape(self.config.horizon, -1))
    )
    x, _ = jax.lax.scan(
      lambda x, block: (x + jax.nn.relu(block(x)), None), x, self.head_blocks
    )
    record = {}
    if hooks.taps.attention:
      record["attention"] = backbone.recorded(context.attention)
    return self.action_out(x), record


def roles(
  config: Config, inputs: policy.Inputs, camera_roles: Sequence[Role]
) -> jax.Array:
  """Returns the role of every token. The stop token counts as an action."""
  prefix = backbone.prefix_roles(config.backbone, inputs, camera_roles)
  words = len(inputs.text_roles)
  return jnp.concat(
    [
      prefix[: 1 - words],
      jnp.full(min(config.state_width, 1), Role.PROPRIO),
      prefix[1 - words :],
      jnp.full(config.horizon * config.action_width + 1, Role.ACTION),
    ]
  )
