"""Small layers that the families share. They hold weights and nothing else.

A `stack` is a leading shape: `(depth,)` gives the weights of all layers at
once, which `jax.lax.scan` then hands to its body one layer at a time.
"""

from collections.abc import Callable
import functools
import math
import string

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import precision

Shape = tuple[int, ...]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  "gelu": jax.nn.gelu,
  "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
  "silu": jax.nn.silu,
}


def normal(rngs: nnx.Rngs, shape: Shape, fan_in: float) -> nnx.Param:
  """Returns a random weight that keeps its input's scale."""
  return nnx.Param(jax.random.normal(rngs.params(), shape) * fan_in**-0.5)


class Dense(nnx.Module):
  """An affine map from the last axes of an array to new ones.

  Attributes:
    is_rounded: As for `precision.einsum`.
  """

  def __init__(
    self,
    inputs: Shape,
    outputs: Shape,
    *,
    stack: Shape = (),
    is_rounded: bool = False,
    rngs: nnx.Rngs,
  ):
    self.is_rounded = is_rounded
    self.kernel = normal(rngs, (*stack, *inputs, *outputs), math.prod(inputs))
    self.bias = nnx.Param(jnp.zeros((*stack, *outputs)))
    old = string.ascii_lowercase[: len(inputs)]
    new = string.ascii_uppercase[: len(outputs)]
    self.subscripts = f"...{old},{old}{new}->...{new}"

  def __call__(self, x: jax.Array) -> jax.Array:
    """Applies the map."""
    product = precision.einsum(
      self.subscripts, x, self.kernel, is_rounded=self.is_rounded
    )
    return product + self.bias[...]


class LayerNorm(nnx.Module):
  """Layer normalization with a scale and a bias."""

  def __init__(self, width: int, *, stack: Shape = (), epsilon: float = 1e-6):
    self.scale = nnx.Param(jnp.ones((*stack, width)))
    self.bias = nnx.Param(jnp.zeros((*stack, width)))
    self.epsilon = epsilon

  def __call__(self, x: jax.Array) -> jax.Array:
    """Normalizes the last axis."""
    x -= x.mean(axis=-1, keepdims=True)
    return rms_normalize(x, self.epsilon) * self.scale[...] + self.bias[...]


def rms_normalize(x: jax.Array, epsilon: float = 1e-6) -> jax.Array:
  """Scales the last axis to a root mean square of one."""
  return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def rope(x: jax.Array, positions: jax.Array, base: float = 10_000) -> jax.Array:
  """Rotates `[tokens, heads, width]` by position, pairing a head's halves."""
  half = x.shape[-1] // 2
  periods = base ** (jnp.arange(half, dtype=jnp.float32) / half)
  angles = positions[:, None, None] / periods
  sin, cos = jnp.sin(angles), jnp.cos(angles)
  first, second = x[..., :half], x[..., half:]
  return jnp.concat(
    [first * cos - second * sin, second * cos + first * sin], axis=-1
  )
