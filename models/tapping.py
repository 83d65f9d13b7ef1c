"""Reduces a layer's states and attention to what `policy.Taps` asks for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import policy


def states(taps: policy.Taps, x: jax.Array, roles: jax.Array) -> policy.Record:
  """Returns the taps of one layer's states, `[tokens, width]`."""
  record = {"hidden": x} if taps.hidden else {}
  if taps.pooled:
    chosen = jnp.stack([jnp.isin(roles, np.array([*v])) for v in taps.pooled])
    sums = jnp.matmul(chosen.astype(x.dtype), x, precision="highest")
    record["pooled"] = sums / chosen.sum(axis=1, keepdims=True)
  return record


def attention(
  taps: policy.Taps, weights: jax.Array, *, actions: Any, words: Any
) -> policy.Record:
  """Returns the taps of one layer's attention.

  Args:
    taps: What to record.
    weights: `[heads, queries, keys]`.
    actions: Indexes the action queries, or is None if there are none.
    words: Indexes the prompt's slots, likewise.
  """
  heads = np.array(taps.heads) if taps.heads else slice(None)
  return {
    name: weights[:, rows][heads].mean(axis=0)
    for name, wanted, rows in [
      ("attention", taps.attention, actions),
      ("word_attention", taps.word_attention, words),
    ]
    if wanted and rows is not None
  }


def after(first: policy.Record, layers: policy.Record) -> policy.Record:
  """Puts the states before the first layer in front of the layers' own."""
  return layers | {
    name: jnp.concat([it[None], layers[name]]) for name, it in first.items()
  }
