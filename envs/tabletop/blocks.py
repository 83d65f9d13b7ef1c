"""Maps a function over slots, a block at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CPU_BLOCK = 8


def map_wanted(function: Callable[..., Any], wanted: Any, *slots: Any) -> Any:
  """Applies `function` to each slot. Results of unwanted slots mean nothing.

  An accelerator takes all slots at once. A CPU takes a few at a time, which
  stay in its cache, and skips the rest once no wanted slot is left. A slot's
  arithmetic there does not depend on how many slots there are.

  Args:
    function: Takes one slot of each of `slots`.
    wanted: Booleans, `[slots]`.
    *slots: Trees of arrays with a leading slot axis.

  Returns:
    The results, with a leading slot axis.
  """
  batched = jax.vmap(function)
  if jax.default_backend() != "cpu":
    return batched(*slots)
  batched = jax.jit(batched, inline=True)  # Traced once, though used twice.
  count = wanted.sum()
  order = jnp.argsort(~wanted)

  def run_block(number: jax.Array, results: Any) -> Any:
    places = number * _CPU_BLOCK + jnp.arange(_CPU_BLOCK)
    rows = order[jnp.minimum(places, count - 1)]
    block = batched(*jax.tree.map(lambda leaf: leaf[rows], slots))
    return jax.tree.map(lambda old, new: old.at[rows].set(new), results, block)

  one_block = jax.tree.map(lambda leaf: leaf[np.zeros(_CPU_BLOCK, int)], slots)
  empty = jax.tree.map(
    lambda leaf: jnp.zeros((len(wanted), *leaf.shape[1:]), leaf.dtype),
    jax.eval_shape(batched, *one_block),
  )
  return jax.lax.fori_loop(0, -(-count // _CPU_BLOCK), run_block, empty)
