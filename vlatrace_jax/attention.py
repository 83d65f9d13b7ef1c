"""The one attention function, with its mask as an explicit argument."""

import functools
import operator

import chex
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import fused_attention
from vlatrace_jax import precision

# Keys or values, or their consecutive parts, such as a cache and new tokens'.
Parts = jax.Array | tuple[jax.Array, ...]


def mask(
  base: jax.Array,
  roles: jax.Array,
  blocked_roles: jax.Array,
  blocked_tokens: jax.Array | None = None,
) -> jax.Array:
  """Returns which edges one layer keeps.

  The queries are the last tokens among the keys, as when a cache is extended.
  A token always sees itself, so no row is empty.

  Args:
    base: The edges that the model has, `[queries, keys]`.
    roles: The role of each key, `[keys]`.
    blocked_roles: One layer of a knockout, `[heads, query_roles, key_roles]`.
      In floats it is a soft mask: the share of each edge that is removed.
    blocked_tokens: More edges to remove, `[queries, keys]`.

  Returns:
    Booleans, `[heads, queries, keys]`, or for a soft mask the shares kept.
  """
  queries, keys = base.shape
  chex.assert_shape(roles, (keys,))
  blocked = blocked_roles[:, :, roles][:, roles[keys - queries :]]
  if blocked_tokens is not None:
    chex.assert_equal_shape([base, blocked_tokens])
    base = base & ~blocked_tokens
  itself = to_self(queries, keys)
  if blocked.dtype == bool:
    return base & ~blocked | itself
  return jnp.where(itself, 1, base * (1 - blocked))


def to_self(queries: int, keys: int) -> jax.Array:
  """Returns each query's edge to itself, `[queries, keys]`."""
  return jnp.eye(queries, keys, keys - queries, dtype=bool)


def attend(
  query: jax.Array,
  key: Parts,
  value: Parts,
  allowed: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Scaled dot-product attention. A removed edge weighs exactly zero.

  Args:
    query: `[queries, heads, head_width]`.
    key: `[keys, key_heads, head_width]`. Its type is that of the products. If
      it is a tuple of parts, an accelerator reads the first where it lies.
    value: Like `key`. Neighbouring heads share a key head.
    allowed: What `mask` returns, or None for every edge.

  Returns:
    The mixed values, shaped like `query`, and the weights,
    `[heads, queries, keys]`, both in float32.
  """
  whole_key, whole_value = _joined(key), _joined(value)
  chex.assert_equal_shape([whole_key, whole_value])
  mix = fused_attention.choose(_mix, query, whole_key, allowed)
  if mix is _mix:
    weights = _weigh(query, key, allowed)
    return mix_values(weights, value), weights
  # The compiler drops the weights unless they are recorded. The values come
  # from the fused kernel even then, so that recording changes no action.
  mixed = mix(query, whole_key, whole_value, allowed)
  return mixed, _weigh(query, key, allowed)


def attend_among(
  query: jax.Array,
  key: Parts,
  value: Parts,
  allowed: jax.Array,
  present: jax.Array,
) -> tuple[jax.Array, jax.Array]:
  """Does what `attend` does, in a layer that has only some of the keys.

  A query's own key may be absent, so a knockout can leave it with no key at
  all. Its weights and its output are then zero.

  Args:
    query: As for `attend`.
    key: Likewise.
    value: Likewise.
    allowed: What `mask` returns.
    present: Booleans, `[keys]`.

  Returns:
    What `attend` returns.
  """
  allowed = allowed * present
  is_empty = ~(allowed > 0).any(axis=-1, keepdims=True)
  # The softmax of an empty row would put NaN into the gradients.
  filled = jnp.where(is_empty, to_self(len(query), len(present)), allowed)
  mixed, weights = attend(query, key, value, filled)
  return (
    jnp.where(is_empty.swapaxes(0, 1), 0, mixed),
    jnp.where(is_empty, 0, weights),
  )


def _mix(
  query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array | None
) -> jax.Array:
  return mix_values(_weigh(query, key, allowed), value)


def _weigh(
  query: jax.Array, key: Parts, allowed: jax.Array | None
) -> jax.Array:
  queries, heads, width = query.shape
  parts = _operands(key)
  key_heads = parts[0].shape[1]
  # Heads that share keys become more rows of one product.
  grouped = (query * width**-0.5).swapaxes(0, 1).reshape(key_heads, -1, width)
  grouped, by_part = grouped.astype(parts[0].dtype), []
  for part in parts:
    by_part.append(
      precision.einsum("hqd,hkd->hqk", grouped, part.swapaxes(0, 1))
    )
    # XLA would merge products that share an operand, by joining the others.
    grouped = jax.lax.optimization_barrier(grouped)
  logits = jnp.concat(by_part, axis=-1).reshape(heads, queries, -1)
  if allowed is not None and allowed.dtype != bool:
    logits += jnp.log(jnp.where(allowed > 0, allowed, 1))
    allowed = allowed > 0
  if allowed is not None:
    logits = jnp.where(allowed, logits, -jnp.inf)
  return jax.nn.softmax(logits)


def mix_values(weights: jax.Array, value: Parts) -> jax.Array:
  """Sums the values by weights of shape `[heads, queries, keys]`."""
  heads, queries, keys = weights.shape
  parts = _operands(value)
  grouped = weights.reshape(parts[0].shape[1], -1, keys)
  ends = np.cumsum([len(part) for part in parts])
  by_part = [
    precision.einsum(
      "hqk,hkd->hqd", grouped[..., end - len(part) : end], part.swapaxes(0, 1)
    )
    for part, end in zip(parts, ends, strict=True)
  ]
  mixed = functools.reduce(operator.add, by_part)
  return mixed.reshape(heads, queries, -1).swapaxes(0, 1)


def _joined(parts: Parts) -> jax.Array:
  return jnp.concat(parts) if isinstance(parts, tuple) else parts


def _operands(parts: Parts) -> list[jax.Array]:
  """Returns the arrays that each get a product of their own."""
  is_split = isinstance(parts, tuple) and len(parts) > 1
  if not is_split or jax.default_backend() == "cpu":
    return [_joined(parts)]
  # Joining would copy the whole cache at every step, which takes an accelerator
  # twice as long as attending to it.
  return [parts[0], _joined(parts[1:])]
