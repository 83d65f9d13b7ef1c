"""A vision transformer, as in SigLIP and DINOv2."""

import dataclasses
import functools

import chex
from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer

# What a block's states are multiplied by after attention, and then shifted by.
Modulation = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes and options. The defaults are those of π0.5's SigLIP.

  Attributes:
    depth: The blocks that are run.
    width: Of a token.
    heads: Of attention.
    mlp_width: Of a block's hidden layer.
    patch: Pixels on a patch's side.
    grid: Patches on an image's side.
    activation: One of `layers.ACTIVATIONS`.
    extra_tokens: Class and register tokens, which are left out of the result.
    layer_scale: Whether each residual branch has a learned gain.
    final_norm: Whether the result is normalized.
  """

  depth: int
  width: int
  heads: int
  mlp_width: int
  patch: int
  grid: int
  activation: str = "gelu"
  extra_tokens: int = 0
  layer_scale: bool = False
  final_norm: bool = True

  @property
  def image_size(self) -> int:
    """The side of an image, in pixels."""
    return self.patch * self.grid


@dataclasses.dataclass(frozen=True)
class BlocksConfig:
  """Sizes of an encoder's layers. BART normalizes after a branch, not first."""

  depth: int
  width: int
  heads: int
  mlp_width: int
  activation: str = "gelu"
  layer_scale: bool = False
  epsilon: float = 1e-6
  norm_first: bool = True

  def site_widths(self, stack: str) -> dict[str, int]:
    """Returns `Description.widths` for a stack of these layers."""
    return sites.widths(
      stack,
      width=self.width,
      head_width=self.width // self.heads,
      mlp_width=self.mlp_width,
    )


class Blocks(nnx.Module):
  """All layers' weights, stacked. `transformer.run` calls each layer."""

  def __init__(self, config: BlocksConfig, *, rngs: nnx.Rngs):
    self.config = config
    stack, width, mlp = (config.depth,), (config.width,), (config.mlp_width,)
    heads = (config.heads, config.width // config.heads)

    def norm() -> layers.LayerNorm:
      return layers.LayerNorm(config.width, stack=stack, epsilon=config.epsilon)

    dense = functools.partial(
      layers.Dense, stack=stack, is_rounded=True, rngs=rngs
    )
    self.attention_norm = norm()
    self.query = dense(width, heads)
    self.key = dense(width, heads)
    self.value = dense(width, heads)
    self.out = dense(heads, width)
    self.mlp_norm = norm()
    self.up = dense(width, mlp)
    self.down = dense(mlp, width)
    self.gain = nnx.data(None)
    if config.layer_scale:
      self.gain = nnx.Param(jnp.ones((*stack, 2, *width)))

  def __call__(
    self,
    x: jax.Array,
    allowed: jax.Array | None,
    hooks: transformer.Unhooked,
    modulation: Modulation | None = None,
  ) -> tuple[jax.Array, None]:
    """Runs one layer, and returns the new `x`. An encoder keeps no cache."""
    norm_first = self.config.norm_first
    dtype = precision.read(self.key.kernel).dtype
    gain = (1.0, 1.0) if self.gain is None else self.gain[...]

    normed = self.attention_norm(x) if norm_first else x
    mixed = hooks.attend(
      self.query(normed),
      self.key(normed).astype(dtype),
      self.value(normed).astype(dtype),
      allowed,
    )
    x += gain[0] * self.out(mixed)
    x = x if norm_first else self.attention_norm(x)
    if modulation is not None:
      x = x * modulation[0] + modulation[1]

    normed = self.mlp_norm(x) if norm_first else x
    hidden = layers.ACTIVATIONS[self.config.activation](self.up(normed))
    hidden = hooks.visit("mlp_hidden", hidden)
    x += hooks.visit("mlp_out", gain[1] * self.down(hidden))
    return (x if norm_first else self.mlp_norm(x)), None


class Vit(nnx.Module):
  """Turns an image into a token for each patch, row by row."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    patch = (config.patch, config.patch, 3)
    self.patches = layers.Dense(patch, (config.width,), rngs=rngs)
    self.positions = layers.normal(
      rngs, (1, config.grid**2, config.width), config.width
    )
    self.blocks = Blocks(
      BlocksConfig(
        depth=config.depth,
        width=config.width,
        heads=config.heads,
        mlp_width=config.mlp_width,
        activation=config.activation,
        layer_scale=config.layer_scale,
      ),
      rngs=rngs,
    )
    self.norm = self.extra_tokens = nnx.data(None)
    if config.final_norm:
      self.norm = layers.LayerNorm(config.width)
    if config.extra_tokens:
      self.extra_tokens = layers.normal(
        rngs, (config.extra_tokens, config.width), config.width
      )

  def __call__(
    self, pixels: jax.Array, by_layer: Modulation | None = None
  ) -> jax.Array:
    """Maps normalized `[height, width, 3]` to `[patches, width]`."""
    grid, patch = self.config.grid, self.config.patch
    chex.assert_shape(pixels, (grid * patch, grid * patch, 3))
    tiles = pixels.reshape(grid, patch, grid, patch, 3).swapaxes(1, 2)
    x = self.patches(tiles.reshape(-1, patch, patch, 3)) + self.positions[0]
    if self.extra_tokens is not None:
      x = jnp.concat([self.extra_tokens[...], x])
    hooks = transformer.Unhooked()  # The vision tower has no sites.
    x, _ = jax.lax.scan(
      lambda x, layer: layer[0](x, None, hooks, layer[1]),
      x,
      (self.blocks, by_layer),
    )
    x = x[self.config.extra_tokens :]
    return x if self.norm is None else self.norm(x)
