"""Prismatic, the VLM inside OpenVLA: DINOv2 and SigLIP, a projector and Llama.

The sequence is BOS, each camera's patches, the rest of the padded prompt, then
the actions.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import attention
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models import tapping
from vlatrace_jax.models import vit

Role = tokens.Role

CAMERAS = ("main", "wrist", "second_wrist")
END_TOKEN = 2


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes.

  Attributes:
    dino: DINOv2, up to the block whose output is used.
    siglip: SigLIP, likewise.
    language: Llama.
    vocabulary: Rows of the embedding.
    pixel_means: What each tower subtracts from RGB in [0, 1].
    pixel_deviations: What it then divides by.
  """

  dino: vit.Config
  siglip: vit.Config
  language: decoder.Config
  vocabulary: int
  # DINOv2's are ImageNet's, rounded to bfloat16 as in the released models.
  pixel_means: tuple[tuple[float, ...], ...] = (
    (0.484375, 0.455078125, 0.40625),
    (0.5, 0.5, 0.5),
  )
  pixel_deviations: tuple[tuple[float, ...], ...] = (
    (0.228515625, 0.2236328125, 0.224609375),
    (0.5, 0.5, 0.5),
  )

  def with_exact_imagenet(self) -> "Config":
    """Returns the same with the constants that Prismatic itself uses."""
    return dataclasses.replace(
      self,
      pixel_means=((0.485, 0.456, 0.406), self.pixel_means[1]),
      pixel_deviations=((0.229, 0.224, 0.225), self.pixel_deviations[1]),
    )


class Pass(NamedTuple):
  """What one pass of some tokens through Llama gives.

  Attributes:
    final: Their states after the last norm, `[tokens, width]`.
    cache: Each layer's keys and values.
    record: The taps.
  """

  final: jax.Array
  cache: decoder.Cache
  record: policy.Record


class Backbone(nnx.Module):
  """The weights, and the parts of a forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    seen, width = config.dino.width + config.siglip.width, config.language.width
    self.dino = vit.Vit(config.dino, rngs=rngs)
    self.siglip = vit.Vit(config.siglip, rngs=rngs)
    self.projector_in = layers.Dense((seen,), (4 * seen,), rngs=rngs)
    self.projector_middle = layers.Dense((4 * seen,), (width,), rngs=rngs)
    self.projector_out = layers.Dense((width,), (width,), rngs=rngs)
    self.embedding = layers.normal(rngs, (config.vocabulary, width), width)
    self.language = decoder.Blocks(config.language, adaptive=False, rngs=rngs)
    self.language_norm = decoder.Norm(width, epsilon=config.language.epsilon)

  def features(self, image: jax.Array) -> jax.Array:
    """Maps RGB bytes to both towers' features, `[patches, widths]`."""
    chex.assert_type(image, jnp.uint8)
    means = np.array(self.config.pixel_means, np.float32)
    deviations = np.array(self.config.pixel_deviations, np.float32)
    dino, siglip = (image / 255 - means[:, None, None]) / deviations[
      :, None, None
    ]
    return jnp.concat([self.dino(dino), self.siglip(siglip)], axis=-1)

  def embed_words(self, ids: jax.Array) -> jax.Array:
    """Looks tokens up."""
    return precision.read(self.embedding[...][ids]).astype(jnp.float32)

  def embed(self, inputs: policy.Inputs) -> jax.Array:
    """Returns the prefix's first states, in the order of `prefix_roles`."""
    gelu = layers.ACTIVATIONS["exact_gelu"]
    x = gelu(self.projector_in(jax.vmap(self.features)(inputs.images)))
    patches = self.projector_out(gelu(self.projector_middle(x)))
    words = self.embed_words(inputs.token_ids)
    return jnp.concat([words[:1], *patches, words[1:]])

  def run(
    self,
    first: jax.Array,
    roles: jax.Array,
    knockout: knockout_lib.Knockout,
    blocked_tokens: jax.Array | None,
    taps: policy.Taps,
    *,
    watched: jax.Array,
    words: np.ndarray | None = None,
    earlier: decoder.Cache | None = None,
    causal: bool = True,
  ) -> Pass:
    """Runs the last tokens of a sequence through Llama.

    Args:
      first: Their states before the first layer, `[queries, width]`.
      roles: Of the whole sequence so far, `[keys]`.
      knockout: Edges to remove, by role.
      blocked_tokens: Edges to remove, by token. It may cover later tokens too.
      taps: What to record.
      watched: The queries that actions are read from.
      words: The queries that are the prompt's slots.
      earlier: The cache of the tokens before them.
      causal: Whether a token is blind to later ones.

    Returns:
      The pass. With `hidden`, its record holds `final` too.
    """
    queries, keys = len(first), len(roles)
    real = roles != Role.PADDING
    positions = (jnp.cumsum(real) - 1)[-queries:]
    base = real[-queries:, None] & real
    if causal:
      base &= np.tri(queries, keys, keys - queries, dtype=bool)
    if blocked_tokens is not None:
      blocked_tokens = blocked_tokens[:, keys - queries : keys, :keys]

    def layer(x: jax.Array, parts: Any) -> tuple[jax.Array, Any]:
      block, cache, *blocked = parts
      allowed = attention.mask(base, roles, *blocked)
      x, cache, weights = block(x, positions, allowed, earlier=cache)
      seen = tapping.attention(taps, weights, actions=watched, words=words)
      return x, (cache, seen | tapping.states(taps, x, roles[-queries:]))

    last, (cache, record) = jax.lax.scan(
      layer, first, (self.language, earlier, knockout.blocked, blocked_tokens)
    )
    final, _ = self.language_norm(last)
    before = tapping.states(taps, first, roles[-queries:])
    record = tapping.after(before, record)
    if taps.hidden:
      record["final"] = final
    return Pass(final, cache, record)


def recorded(attention: jax.Array | None) -> jax.Array:
  """Returns the weights that `encode` left for `decode` to report."""
  if attention is None:
    raise ValueError("To record attention, give `encode` the same taps.")
  return attention


def word_slots(inputs: policy.Inputs, end: int) -> np.ndarray:
  """Returns where the prompt's slots are, given where they end."""
  return np.append(0, np.arange(end - len(inputs.token_ids) + 1, end))


def role_of(camera: int) -> Role:
  """Returns the role of a camera's patches. Both wrists share one."""
  return Role.WRIST_IMAGE if camera else Role.MAIN_IMAGE


def prefix_roles(config: Config, inputs: policy.Inputs) -> jax.Array:
  """Returns the role of every token before the actions."""
  cameras = [role_of(camera) for camera in range(len(inputs.images))]
  patches = np.repeat(cameras, config.dino.grid**2)
  return jnp.concat([inputs.text_roles[:1], patches, inputs.text_roles[1:]])
