"""DaViT, Florence-2's vision: attention in windows, then over channels."""

import dataclasses
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import attention
from vlatrace_jax import precision
from vlatrace_jax.models import layers

EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes of one stage, which begins with a strided convolution."""

  width: int
  depth: int
  heads: int
  groups: int
  window: int
  patch: int
  stride: int
  padding: int
  norm_first: bool


class _Convolution(nnx.Module):
  def __init__(self, shape: layers.Shape, *stack: int, rngs: nnx.Rngs):
    self.kernel = layers.normal(
      rngs, (*stack, *shape), shape[0] ** 2 * shape[2]
    )
    self.bias = nnx.Param(jnp.zeros((*stack, shape[-1])))

  def __call__(self, x: jax.Array, stride: int = 1, pad: int = 1) -> jax.Array:
    kernel = precision.read(self.kernel).astype(jnp.float32)
    return (
      jax.lax.conv_general_dilated(
        x[None],
        kernel,
        window_strides=(stride, stride),
        padding=[(pad, pad)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision="highest",
      )[0]
      + self.bias[...]
    )


def in_row_order(x: jax.Array) -> jax.Array:
  """Returns `x`, and makes XLA finish any transpose of it before going on.

  Convolutions and attention over channels leave the channels first in memory.
  XLA's GPU compiler can fail if it fuses their transpose into a product.
  """
  # A barrier lets a layout pass, unless the array is flat.
  return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


class _Half(nnx.Module):
  """Half of each block of a stage: attention of one kind, and an MLP."""

  def __init__(self, config: Config, *, spatial: bool, rngs: nnx.Rngs):
    self.config, self.spatial = config, spatial
    depth, width = config.depth, config.width

    def dense(inputs: int, outputs: int) -> layers.Dense:
      return layers.Dense((inputs,), (outputs,), stack=(depth,), rngs=rngs)

    self.conv1 = _Convolution((3, 3, 1, width), depth, rngs=rngs)
    self.norm1 = layers.LayerNorm(width, stack=(depth,), epsilon=EPSILON)
    self.qkv, self.proj = dense(width, 3 * width), dense(width, width)
    self.conv2 = _Convolution((3, 3, 1, width), depth, rngs=rngs)
    self.norm2 = layers.LayerNorm(width, stack=(depth,), epsilon=EPSILON)
    self.fc1, self.fc2 = dense(width, 4 * width), dense(4 * width, width)

  def __call__(self, x: jax.Array) -> jax.Array:
    x += self.conv1(x)
    mix = self._within_windows if self.spatial else self._over_channels
    x += self.proj(in_row_order(mix(in_row_order(self.norm1(x)))))
    x += self.conv2(x)
    gelu = layers.ACTIVATIONS["exact_gelu"]
    return x + self.fc2(gelu(self.fc1(in_row_order(self.norm2(x)))))

  def _within_windows(self, x: jax.Array) -> jax.Array:
    side, window, heads = len(x), self.config.window, self.config.heads
    count = -(-side // window)
    # The zeros are attended to, as in the original.
    x = jnp.pad(x, [(0, count * window - side)] * 2 + [(0, 0)])
    x = x.reshape(count, window, count, window, -1).swapaxes(1, 2)
    parts = self.qkv(x).reshape(count**2, window**2, 3, heads, -1)
    x, _ = jax.vmap(attention.attend)(*jnp.unstack(parts, axis=2))
    x = x.reshape(count, count, window, window, -1).swapaxes(1, 2)
    return x.reshape(count * window, count * window, -1)[:side, :side]

  def _over_channels(self, x: jax.Array) -> jax.Array:
    parts = self.qkv(x).reshape(len(x) ** 2, 3, self.config.groups, -1)
    # Channels are the tokens, so the scale comes from the number of pixels.
    mixed, _ = attention.attend(*parts.transpose(1, 3, 2, 0))
    return mixed.T.reshape(x.shape)


class Stage(nnx.Module):
  """Maps a square `[side, side, inputs]` to a smaller and wider one."""

  def __init__(self, config: Config, inputs: int, *, rngs: nnx.Rngs):
    self.config = config
    shape = (config.patch, config.patch, inputs, config.width)
    self.patches = _Convolution(shape, rngs=rngs)
    normed = inputs if config.norm_first else config.width
    self.norm = layers.LayerNorm(normed, epsilon=EPSILON)
    self.spatial = _Half(config, spatial=True, rngs=rngs)
    self.channel = _Half(config, spatial=False, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    """Runs the stage."""
    config = self.config
    x = self.norm(x) if config.norm_first else x
    x = self.patches(x, config.stride, config.padding)
    x = x if config.norm_first else self.norm(x)

    def run_block(x: jax.Array, halves: tuple[_Half, _Half]) -> Any:
      spatial, channel = halves
      return channel(spatial(x)), None

    return jax.lax.scan(run_block, x, (self.spatial, self.channel))[0]
