"""Prismatic, the VLM inside OpenVLA: DINOv2 and SigLIP, a projector and Llama.

The sequence is BOS, each camera's patches, the rest of the padded prompt, then
the actions.
"""

from collections.abc import Mapping, Sequence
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
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer
from vlatrace_jax.models import vit

Role = tokens.Role

CAMERAS = ("main", "wrist", "second_wrist")
CAMERA_ROLES = tokens.camera_roles(CAMERAS)
END_TOKEN = 2

# What FiLM does in DINOv2 and in SigLIP.
Modulations = tuple[vit.Modulation | None, vit.Modulation | None]
_NO_FILM = (None, None)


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


class Backbone(nnx.Module):
  """The weights, and the parts of a forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    vision = config.dino.width + config.siglip.width
    width = config.language.width
    self.dino = vit.Vit(config.dino, rngs=rngs)
    self.siglip = vit.Vit(config.siglip, rngs=rngs)
    self.projector_in = layers.Dense((vision,), (4 * vision,), rngs=rngs)
    self.projector_middle = layers.Dense((4 * vision,), (width,), rngs=rngs)
    self.projector_out = layers.Dense((width,), (width,), rngs=rngs)
    self.embedding = layers.normal(rngs, (config.vocabulary, width), width)
    self.language = decoder.Blocks(config.language, adaptive=False, rngs=rngs)
    self.language_norm = decoder.Norm(width, epsilon=config.language.epsilon)

  def features(
    self, image: jax.Array, film: Modulations = _NO_FILM
  ) -> jax.Array:
    """Maps RGB bytes to both towers' features, `[patches, widths]`."""
    chex.assert_type(image, jnp.uint8)
    means = np.array(self.config.pixel_means, np.float32)
    deviations = np.array(self.config.pixel_deviations, np.float32)
    means, deviations = means[:, None, None], deviations[:, None, None]
    dino, siglip = (image / 255 - means) / deviations
    return jnp.concat(
      [self.dino(dino, film[0]), self.siglip(siglip, film[1])], axis=-1
    )

  def embed_words(self, ids: jax.Array) -> jax.Array:
    """Looks tokens up."""
    return precision.read(self.embedding[...][ids]).astype(jnp.float32)

  def embed(
    self, inputs: policy.Inputs, film: Modulations = _NO_FILM
  ) -> jax.Array:
    """Returns the prefix's first states, in the order of `prefix_roles`."""
    gelu = layers.ACTIVATIONS["exact_gelu"]
    features = jax.vmap(lambda image: self.features(image, film))(inputs.images)
    x = gelu(self.projector_in(features))
    patches = self.projector_out(gelu(self.projector_middle(x)))
    words = self.embed_words(inputs.token_ids)
    return jnp.concat([words[:1], *patches, words[1:]])

  def run(
    self,
    embedded: jax.Array,
    roles: jax.Array,
    hooks: sites.Hooks,
    *,
    stacks: Mapping[str, slice],
    action_queries: jax.Array,
    prompt_queries: np.ndarray | None = None,
    earlier: tuple[decoder.Cache, ...] = (),
    outputs: jax.Array | None = None,
    causal: bool = True,
  ) -> transformer.Pass:
    """Runs the last tokens of a sequence through Llama.

    Args:
      embedded: Their states before the first layer, `[queries, width]`.
      roles: Of the whole sequence so far, `[keys]`.
      hooks: What to change and record.
      stacks: Which of the tokens each stack of sites means.
      action_queries: Those that actions are read from.
      prompt_queries: Those that are the prompt's slots.
      earlier: The caches of the tokens before them.
      outputs: Those whose states are returned, if not all.
      causal: Whether a token is blind to later ones.

    Returns:
      The pass, with its states after the last norm. With the `hidden` tap, its
      record holds every token's as `final`.
    """
    queries, keys = len(embedded), len(roles)
    real = roles != Role.PADDING
    edges = real[-queries:, None] & real
    if causal:
      edges &= np.tri(queries, keys, keys - queries, dtype=bool)
    last, cache, record = transformer.run(
      self.language,
      embedded,
      transformer.Tokens(
        roles=roles,
        edges=edges,
        stacks=stacks,
        action_queries=action_queries,
        prompt_queries=prompt_queries,
      ),
      hooks,
      by_layer={"earlier": earlier},
      outputs=outputs,
      positions=(jnp.cumsum(real) - 1)[-queries:],
    )
    final, _ = self.language_norm(last)
    if hooks.taps.hidden:
      record["final"] = self.language_norm(record["hidden"][-1])[0]
    return transformer.Pass(final, cache, record)


def recorded(attention: jax.Array | None) -> jax.Array:
  """Returns the weights that `encode` left for `decode` to report."""
  if attention is None:
    raise ValueError("To record attention, give `encode` the same taps.")
  return attention


def word_slots(inputs: policy.Inputs, end: int) -> np.ndarray:
  """Returns where the prompt's slots are, given where they end."""
  return np.append(0, np.arange(end - len(inputs.token_ids) + 1, end))


def prefix_roles(
  config: Config,
  inputs: policy.Inputs,
  camera_roles: Sequence[Role] = CAMERA_ROLES,
) -> jax.Array:
  """Returns the role of every token before the actions."""
  cameras = camera_roles[: len(inputs.images)]
  patches = np.repeat(cameras, config.dino.grid**2)
  return jnp.concat([inputs.text_roles[:1], patches, inputs.text_roles[1:]])
