"""The one attention function, with its mask as an explicit argument."""

import chex
import jax
import jax.numpy as jnp

from vlatrace_jax import fused_attention
from vlatrace_jax import precision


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
  key: jax.Array,
  value: jax.Array,
  allowed: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Scaled dot-product attention. A removed edge weighs exactly zero.

  Args:
    query: `[queries, heads, head_width]`.
    key: `[keys, key_heads, head_width]`. Its type is that of the products.
    value: Like `key`. Neighbouring heads share a key head.
    allowed: What `mask` returns, or None for every edge.

  Returns:
    The mixed values, shaped like `query`, and the weights,
    `[heads, queries, keys]`, both in float32.
  """
  chex.assert_equal_shape([key, value])
  mix = fused_attention.choose(_mix, query, key, allowed)
  if mix is _mix:
    weights = _weigh(query, key, allowed)
    return mix_values(weights, value), weights
  # The compiler drops the weights unless they are recorded. The values come
  # from the fused kernel even then, so that recording changes no action.
  return mix(query, key, value, allowed), _weigh(query, key, allowed)


def attend_among(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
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
  filled = jnp.where(is_empty, to_self(len(query), len(key)), allowed)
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
  query: jax.Array, key: jax.Array, allowed: jax.Array | None
) -> jax.Array:
  queries, heads, width = query.shape
  keys, key_heads, _ = key.shape
  # Heads that share keys become more rows of one product.
  grouped = (query * width**-0.5).swapaxes(0, 1).reshape(key_heads, -1, width)
  logits = precision.einsum("hqd,hkd->hqk", grouped, key.swapaxes(0, 1))
  logits = logits.reshape(heads, queries, keys)
  if allowed is not None and allowed.dtype != bool:
    logits += jnp.log(jnp.where(allowed > 0, allowed, 1))
    allowed = allowed > 0
  if allowed is not None:
    logits = jnp.where(allowed, logits, -jnp.inf)
  return jax.nn.softmax(logits)


def mix_values(weights: jax.Array, value: jax.Array) -> jax.Array:
  """Sums the values by weights of shape `[heads, queries, keys]`."""
  heads, queries, keys = weights.shape
  grouped = weights.reshape(value.shape[1], -1, keys)
  mixed = precision.einsum("hqk,hkd->hqd", grouped, value.swapaxes(0, 1))
  return mixed.reshape(heads, queries, -1).swapaxes(0, 1)
