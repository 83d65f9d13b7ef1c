"""Florence-2 without its decoder: DaViT, a projection and BART's encoder."""

import dataclasses

import chex
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer
from vlatrace_jax.models import vit
from vlatrace_jax.models.xvla import davit

_POSITION_OFFSET = 2  # BART leaves the first rows of its table unused.


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes.

  Attributes:
    stages: DaViT's.
    encoder: BART's layers.
    vocabulary: Rows of the embedding.
    positions: Rows of the encoder's position table.
    grid_rows: Rows of each of the image's two position tables.
    frames: Rows of the stored table of a video's frames, of which one is used.
  """

  stages: tuple[davit.Config, ...]
  encoder: vit.BlocksConfig
  vocabulary: int
  positions: int
  grid_rows: int
  frames: int

  def view_tokens(self, image_size: int) -> int:
    """Returns how many tokens an image gives: its mean, then its grid."""
    for stage in self.stages:
      padded = image_size + 2 * stage.padding
      image_size = (padded - stage.patch) // stage.stride + 1
    return 1 + image_size**2


class Florence(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    inputs = [3, *(stage.width for stage in config.stages)]
    features, width = inputs.pop(), config.encoder.width
    self.stages = nnx.List(
      [
        davit.Stage(stage, count, rngs=rngs)
        for stage, count in zip(config.stages, inputs, strict=True)
      ]
    )
    self.columns = layers.normal(
      rngs, (config.grid_rows, features // 2), features
    )
    self.rows = layers.normal(rngs, (config.grid_rows, features // 2), features)
    self.first_frame = layers.normal(rngs, (features,), features)
    self.projection = layers.normal(rngs, (features, width), features)
    self.projection_norm = layers.LayerNorm(width, epsilon=davit.EPSILON)
    self.embedding = layers.normal(rngs, (config.vocabulary, width), width)
    self.positions = layers.normal(rngs, (config.positions, width), width)
    self.embedding_norm = layers.LayerNorm(width, epsilon=davit.EPSILON)
    self.encoder = vit.Blocks(config.encoder, rngs=rngs)

  def see(self, pixels: jax.Array) -> jax.Array:
    """Maps a normalized image to its tokens, `[view_tokens, width]`."""
    x = pixels
    for stage in self.stages:
      x = stage(x)
    side = len(x)
    columns, rows, frame = (
      precision.read(table)
      for table in (self.columns, self.rows, self.first_frame)
    )
    x += jnp.concat(
      jnp.broadcast_arrays(columns[None, :side], rows[:side, None]), axis=-1
    )
    x = x.reshape(side**2, -1) + frame
    x = jnp.concat([x.mean(axis=0, keepdims=True), x])
    return self.projection_norm(
      precision.einsum("td,dw->tw", davit.in_row_order(x), self.projection)
    )

  def read(
    self,
    view: jax.Array,
    inputs: policy.Inputs,
    hooks: sites.Hooks,
    role: tokens.Role = tokens.Role.MAIN_IMAGE,
  ) -> tuple[jax.Array, policy.Record]:
    """Runs the encoder on the first view's tokens, then on every text slot."""
    words = precision.read(self.embedding[...][inputs.token_ids])
    x = jnp.concat([view, words.astype(jnp.float32)])
    x += self.positions[...][_POSITION_OFFSET : _POSITION_OFFSET + len(x)]
    return run_blocks(
      self.encoder,
      self.embedding_norm(x),
      encoder_roles(len(view), inputs.text_roles, role),
      hooks,
      stack="prefix",
      prompt_queries=slice(len(view), None),
    )

  def encode(
    self, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Runs Florence-2 alone. See `Policy.encode`."""
    return self.read(self.see(inputs.images[0]), inputs, hooks)


def encoder_roles(
  view_tokens: int, text_roles: jax.Array, role: tokens.Role
) -> jax.Array:
  """Returns the role of each of the encoder's tokens."""
  return jnp.concat([np.full(view_tokens, role), text_roles])


def run_blocks(
  blocks: vit.Blocks,
  embedded: jax.Array,
  roles: jax.Array,
  hooks: sites.Hooks,
  *,
  stack: str,
  step: transformer.Position | None = None,
  action_queries: slice | None = None,
  prompt_queries: slice | None = None,
) -> tuple[jax.Array, policy.Record]:
  """Runs a transformer in which every token, padding too, sees every other.

  Args:
    blocks: Its layers.
    embedded: The states before them, `[tokens, width]`.
    roles: `[tokens]`.
    hooks: With the knockout and token mask of this transformer.
    stack: The stack of sites that its tokens are.
    step: The denoising step, if it runs at each.
    action_queries: Those whose attention the `attention` tap records.
    prompt_queries: Likewise for `word_attention`.

  Returns:
    The last states, and the taps and captures.
  """
  count = len(embedded)
  if hooks.blocked_tokens is not None:
    chex.assert_shape(hooks.blocked_tokens, (None, count, count))
  sequence = transformer.Tokens(
    roles=roles,
    edges=jnp.ones((count, count), bool),
    stacks={stack: transformer.EVERY_TOKEN},
    action_queries=action_queries,
    prompt_queries=prompt_queries,
  )
  last, _, record = transformer.run(
    blocks, embedded, sequence, hooks, step=step
  )
  if hooks.taps.hidden:
    record["final"] = last
  return last, record
