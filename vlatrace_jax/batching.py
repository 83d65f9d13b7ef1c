"""Runs a function of one example on rows, in batches of one fixed size."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib

# By whether the policy is light. One call of any other fills a CPU's matrix
# units.
_BATCH_ON_CPUS = {False: 1, True: 8}
_BATCH_ON_ACCELERATORS = {False: 16, True: 512}


def choose_batch_size(described: policy_lib.Description, given: Any) -> int:
  """Returns how many rows one call of a model takes."""
  if given is None:
    on_cpu = jax.default_backend() == "cpu"
    return (_BATCH_ON_CPUS if on_cpu else _BATCH_ON_ACCELERATORS)[
      described.light
    ]
  return errors.check_count("policy_batch_size", given)


def batches(
  rows: Mapping[int, tuple[Any, ...]], size: int
) -> Iterator[tuple[np.ndarray, Any]]:
  """Stacks rows of one shape. A batch's last row fills it up."""
  by_shape = collections.defaultdict(list)
  for index, row in rows.items():
    by_shape[tuple(map(np.shape, jax.tree.leaves(row)))].append(index)
  for group in by_shape.values():
    for start in range(0, len(group), size):
      indices = group[start : start + size]
      indices += indices[-1:] * (size - len(indices))
      chosen = [rows[index] for index in indices]
      batch = jax.tree.map(lambda *leaves: np.stack(leaves), *chosen)
      yield np.array(indices, np.int32), batch


def for_each_row(function: Callable, weights: Any, *batch: Any) -> Any:
  """Maps `function(weights, *row)` over a batch, inside `jit`."""
  one = functools.partial(function, weights)
  if jax.default_backend() == "cpu" and len(jax.tree.leaves(batch)[0]) > 1:
    # A CPU's kernels round a batch's last rows otherwise than its first.
    return jax.lax.map(lambda row: one(*row), batch)
  return jax.vmap(one)(*batch)


@jax.jit
def take(rows: jax.Array, slots: jax.Array) -> jax.Array:
  """Returns some rows of an array that is on the device."""
  return rows[slots]


def gather(
  parts: Sequence[tuple[np.ndarray, Any]],
  count: int,
  on_host: bool,
  whole: Any = None,
) -> Any:
  """Puts batches' results at their rows of `whole`, or of `count` zeros."""
  if whole is None:
    xp: Any = np if on_host else jnp
    whole = xp.zeros((count, *parts[0][1].shape[1:]), parts[0][1].dtype)
  for slots, part in parts:
    if on_host:
      whole[slots] = np.asarray(part)
    else:
      whole = _scatter(whole, slots, part)
  return whole


@jax.jit
def _scatter(chunks: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
  return chunks.at[slots].set(new)
