"""A vision transformer without a class token, as in SigLIP."""

import dataclasses

import chex
from flax import nnx
import jax

from vlatrace_jax import attention
from vlatrace_jax import precision
from vlatrace_jax.models import layers


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes. An image is `grid` by `grid` patches of `patch` pixels a side."""

  depth: int
  width: int
  heads: int
  mlp_width: int
  patch: int
  grid: int

  @property
  def image_size(self) -> int:
    """The side of an image, in pixels."""
    return self.patch * self.grid


class _Blocks(nnx.Module):
  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    stack, width, mlp = (config.depth,), (config.width,), (config.mlp_width,)
    heads = (config.heads, config.width // config.heads)
    self.attention_norm = layers.LayerNorm(config.width, stack=stack)
    self.query = layers.Dense(width, heads, stack=stack, rngs=rngs)
    self.key = layers.Dense(width, heads, stack=stack, rngs=rngs)
    self.value = layers.Dense(width, heads, stack=stack, rngs=rngs)
    self.out = layers.Dense(heads, width, stack=stack, rngs=rngs)
    self.mlp_norm = layers.LayerNorm(config.width, stack=stack)
    self.up = layers.Dense(width, mlp, stack=stack, rngs=rngs)
    self.down = layers.Dense(mlp, width, stack=stack, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    normed, dtype = (
      self.attention_norm(x),
      precision.read(self.key.kernel).dtype,
    )
    mixed, _ = attention.attend(
      self.query(normed),
      self.key(normed).astype(dtype),
      self.value(normed).astype(dtype),
    )
    x += self.out(mixed)
    return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Vit(nnx.Module):
  """Turns an image into a token for each patch, row by row."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    patch = (config.patch, config.patch, 3)
    self.patches = layers.Dense(patch, (config.width,), rngs=rngs)
    self.positions = layers.normal(
      rngs, (1, config.grid**2, config.width), config.width
    )
    self.blocks = _Blocks(config, rngs=rngs)
    self.norm = layers.LayerNorm(config.width)

  def __call__(self, pixels: jax.Array) -> jax.Array:
    """Maps normalized `[height, width, 3]` to `[patches, width]`."""
    grid, patch = self.config.grid, self.config.patch
    chex.assert_shape(pixels, (grid * patch, grid * patch, 3))
    tiles = pixels.reshape(grid, patch, grid, patch, 3).swapaxes(1, 2)
    x = self.patches(tiles.reshape(-1, patch, patch, 3)) + self.positions[0]
    x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)
    return self.norm(x)
