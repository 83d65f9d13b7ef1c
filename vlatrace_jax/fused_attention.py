"""cuDNN's attention, which never writes the weights to memory."""

from collections.abc import Callable
from concurrent import futures
import functools
import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices

SWITCH = "VLATRACE_FUSED_ATTENTION"
# With fewer queries, as in decoding, the weights are too small to matter.
_LEAST_QUERIES = 64
_TOLERANCE = 0.05  # Several roundings to bfloat16, of values up to 3.

Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], jax.Array]


def implementation() -> str | None:
  """Returns JAX's name for this device's fused kernel, if it has one."""
  return (
    "cudnn" if devices.on_cuda() and os.environ.get(SWITCH) != "0" else None
  )


def choose(plain: Attend, query: Any, key: Any, allowed: Any) -> Attend:
  """Returns a fused stand-in for `plain` on such arguments, or `plain`."""
  name = implementation()
  if (
    name is None
    or devices.is_split(key)
    or key.shape[-1] > _widest_head()
    or key.dtype != jnp.bfloat16
    or len(query) < _LEAST_QUERIES
    or (allowed is not None and allowed.dtype != bool)
  ):
    return plain
  mask_shape = None if allowed is None else allowed.shape
  # Another thread is outside the program that is being traced.
  with futures.ThreadPoolExecutor(1) as outside:
    trial = outside.submit(
      _agrees, plain, name, query.shape, key.shape, mask_shape
    )
  return functools.partial(_fused, plain, name) if trial.result() else plain


def _widest_head() -> int:
  """Returns cuDNN's limit. Before Hopper, π0.5's heads of 256 exceed it."""
  return 256 if devices.compute_capability() >= 9 else 128


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(plain: Attend, name: str, *arguments: Any) -> jax.Array:
  query, key, value, allowed = jax.tree.map(
    lambda array: array[None], arguments
  )
  mixed = _kernel(name)(query.astype(key.dtype), key, value, allowed)
  return mixed[0].astype(jnp.float32)


@_fused.defjvp
def _fused_jvp(plain: Attend, name: str, arguments: Any, tangents: Any) -> Any:
  return jax.jvp(plain, arguments, tangents)


def _kernel(name: Any) -> Attend:
  """Returns attention over a batch, into which `vmap` folds further axes."""

  @jax.custom_batching.custom_vmap
  def attend(query: Any, key: Any, value: Any, allowed: Any) -> jax.Array:
    return jax.nn.dot_product_attention(
      query, key, value, mask=allowed, implementation=name
    )

  # cuDNN's own rule takes it that every operand has the axis, and has it first.
  @attend.def_vmap
  def fold(size: int, batched: list[Any], *arguments: Any) -> Any:
    def folded(array: jax.Array, has_axis: bool) -> jax.Array:
      whole = array if has_axis else jax.lax.broadcast(array, [size])
      return whole.reshape(-1, *whole.shape[2:])

    mixed = attend(*jax.tree.map(folded, list(arguments), batched))
    return mixed.reshape(size, -1, *mixed.shape[1:]), True

  return attend


@functools.cache
def _agrees(
  plain: Attend, name: str, queries: Any, keys: Any, mask: Any
) -> bool:
  """Tries the kernel on a batch, since what cuDNN takes varies by GPU."""
  rng = np.random.default_rng(0)
  batch = [
    rng.uniform(-3, 3, (2, *shape)).astype(jnp.bfloat16)
    for shape in (queries, keys, keys)
  ]
  batch[0] /= 3
  allowed = None
  if mask is not None:
    allowed = _trial_masks(rng, mask)
  try:
    ours, fused = (
      np.asarray(jax.jit(jax.vmap(function))(*batch, allowed))
      for function in (plain, functools.partial(_fused, plain, name))
    )
    if np.abs(ours - fused).max() <= _TOLERANCE:
      return True
    problem = "its results differ from XLA's"
  except Exception as error:  # cuDNN refuses with errors of many kinds.
    problem = repr(error).splitlines()[0][:200]
  logging.getLogger(__name__).warning(
    "Attention over %s keys is left to XLA, since cuDNN's failed: %s",
    list(keys),
    problem,
  )
  return False


def _trial_masks(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
  """Returns two masks: a scattered one, and one like a knockout's."""
  queries, keys = shape[-2:]
  scattered = rng.random(shape) < 0.5
  # A knockout hides whole tiles of leading keys, where a running softmax has
  # no maximum yet. Some queries are left with nothing but themselves.
  first_kept = rng.choice([keys // 2, keys - 8, keys], (*shape[:-1], 1))
  knocked_out = np.arange(keys) >= first_kept
  itself = np.eye(queries, keys, keys - queries, dtype=bool)
  return np.stack([scattered, knocked_out]) | itself
