"""How weights are held and multiplied in float32 and in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import errors

DTYPES = ("float32", "bfloat16")

_ALIGNMENT = 64


def choose(dtype: str | None) -> str:
  """Returns a valid precision; by default bfloat16 on accelerators."""
  if dtype is None:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"
  if dtype not in DTYPES:
    raise errors.unknown("dtype", dtype, DTYPES)
  return dtype


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
  """Returns a host array that `hold` can adopt on a CPU without a copy."""
  size = int(np.prod(shape)) * np.dtype(dtype).itemsize
  raw = np.empty(size + _ALIGNMENT, np.uint8)
  start = -raw.ctypes.data % _ALIGNMENT
  return raw[start : start + size].view(dtype).reshape(shape)


def hold(
  weight: np.ndarray, shards: int = 1, axis: int | None = None
) -> jax.Array:
  """Does what `devices.put_weight` does, for `einsum` and `read` to use."""
  # XLA's CPU compiler would hoist a float32 copy of a whole bfloat16 stack out
  # of the layer scan. It leaves integers alone.
  if weight.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
    weight = weight.view(np.uint16)
  return jax.block_until_ready(devices.put_weight(weight, shards, axis))


def read(held: Any) -> jax.Array:
  """Returns the floating-point value of a held weight, or of part of one."""
  array = held[...]
  if array.dtype == jnp.uint16:
    return jax.lax.bitcast_convert_type(array, jnp.bfloat16)
  return array


def einsum(
  subscripts: str, x: jax.Array, weight: Any, *, is_rounded: bool = False
) -> jax.Array:
  """Multiplies in the weight's precision, and sums in float32.

  Args:
    subscripts: As for `jnp.einsum`.
    x: The activations.
    weight: A held weight, or any array.
    is_rounded: Whether an accelerator writes the sums to memory in the weight's
      precision, as the original models do. That halves a block's traffic.

  Returns:
    The product, in float32.
  """
  weight = read(weight)
  is_rounded = is_rounded and jax.default_backend() != "cpu"
  return jnp.einsum(
    subscripts,
    x.astype(weight.dtype),
    weight,
    # An accelerator would otherwise round float32 operands to about 10 bits.
    precision="highest" if weight.dtype == jnp.float32 else None,
    preferred_element_type=weight.dtype if is_rounded else jnp.float32,
  ).astype(jnp.float32)
