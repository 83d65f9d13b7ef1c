"""Florence-2 without its decoder: DaViT, a projection and BART's encoder."""

import dataclasses
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import attention
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import tokens
from vlatrace_jax.models import layers
from vlatrace_jax.models import tapping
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
    grid_rows: Rows of each of the picture's two position tables.
    frames: Rows of the stored table of a video's frames, of which one is used.
  """

  stages: tuple[davit.Config, ...]
  encoder: vit.BlocksConfig
  vocabulary: int
  positions: int
  grid_rows: int
  frames: int

  def view_tokens(self, image_size: int) -> int:
    """Returns how many tokens a picture gives: its mean, then its grid."""
    for it in self.stages:
      image_size = (image_size + 2 * it.padding - it.patch) // it.stride + 1
    return 1 + image_size**2


class Florence(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    inputs = [3, *(stage.width for stage in config.stages)]
    seen, width = inputs.pop(), config.encoder.width
    self.stages = nnx.List(
      [
        davit.Stage(stage, count, rngs=rngs)
        for stage, count in zip(config.stages, inputs, strict=True)
      ]
    )
    self.columns = layers.normal(rngs, (config.grid_rows, seen // 2), seen)
    self.rows = layers.normal(rngs, (config.grid_rows, seen // 2), seen)
    self.first_frame = layers.normal(rngs, (seen,), seen)
    self.projection = layers.normal(rngs, (seen, width), seen)
    self.projection_norm = layers.LayerNorm(width, epsilon=davit.EPSILON)
    self.embedding = layers.normal(rngs, (config.vocabulary, width), width)
    self.positions = layers.normal(rngs, (config.positions, width), width)
    self.embedding_norm = layers.LayerNorm(width, epsilon=davit.EPSILON)
    self.encoder = vit.Blocks(config.encoder, rngs=rngs)

  def see(self, pixels: jax.Array) -> jax.Array:
    """Maps a normalized picture to its tokens, `[view_tokens, width]`."""
    x = pixels
    for stage in self.stages:
      x = stage(x)
    side = len(x)
    columns, rows, frame = (
      precision.read(it) for it in (self.columns, self.rows, self.first_frame)
    )
    x += jnp.concat(
      jnp.broadcast_arrays(columns[None, :side], rows[:side, None]), axis=-1
    )
    x = x.reshape(side**2, -1) + frame
    x = jnp.concat([x.mean(axis=0, keepdims=True), x])
    return self.projection_norm(
      precision.einsum("td,dw->tw", x, self.projection)
    )

  def read(
    self,
    view: jax.Array,
    inputs: policy.Inputs,
    blocked_roles: Any,
    blocked_tokens: jax.Array | None,
    taps: policy.Taps,
  ) -> tuple[jax.Array, policy.Record]:
    """Runs the encoder on the main view's tokens, then on every text slot."""
    words = precision.read(self.embedding[...][inputs.token_ids])
    x = jnp.concat([view, words.astype(jnp.float32)])
    x += self.positions[...][_POSITION_OFFSET : _POSITION_OFFSET + len(x)]
    roles = encoder_roles(len(view), inputs.text_roles)
    return run_blocks(
      *(self.encoder, self.embedding_norm(x), roles),
      *(blocked_roles, blocked_tokens, taps),
      words=slice(len(view), None),
    )

  def encode(
    self,
    inputs: policy.Inputs,
    knockout: knockout_lib.Knockout,
    blocked_tokens: jax.Array | None,
    taps: policy.Taps,
  ) -> tuple[jax.Array, policy.Record]:
    """Runs Florence-2 alone. See `Policy.encode`."""
    view = self.see(inputs.images[0])
    return self.read(view, inputs, knockout.blocked, blocked_tokens, taps)


def encoder_roles(view_tokens: int, text_roles: jax.Array) -> jax.Array:
  """Returns the role of each of the encoder's tokens."""
  return jnp.concat([np.full(view_tokens, tokens.Role.MAIN_IMAGE), text_roles])


def run_blocks(
  blocks: vit.Blocks,
  first: jax.Array,
  roles: jax.Array,
  blocked_roles: Any,
  blocked_tokens: jax.Array | None,
  taps: policy.Taps,
  *,
  actions: slice | None = None,
  words: slice | None = None,
) -> tuple[jax.Array, policy.Record]:
  """Runs a transformer in which every token, padding too, sees every other.

  Args:
    blocks: Its layers.
    first: The states before them, `[tokens, width]`.
    roles: `[tokens]`.
    blocked_roles: One stack's array of a knockout.
    blocked_tokens: More edges to remove, `[layers, tokens, tokens]`.
    taps: What to record.
    actions: The action queries, if it has any.
    words: The prompt's slots, if their attention is recorded here.

  Returns:
    The last states, and the taps.
  """
  base = jnp.ones((len(first), len(first)), bool)

  def layer(x: jax.Array, parts: Any) -> tuple[jax.Array, Any]:
    block, *blocked = parts
    x, weights = block(x, attention.mask(base, roles, *blocked))
    seen = tapping.attention(taps, weights, actions=actions, words=words)
    return x, seen | tapping.states(taps, x, roles)

  last, record = jax.lax.scan(
    layer, first, (blocks, blocked_roles, blocked_tokens)
  )
  record = tapping.after(tapping.states(taps, first, roles), record)
  if taps.hidden:
    record["final"] = last
  return last, record
