"""What `grams` computes, from products of features. Leading axes are batches.

Nothing here has two axes of samples, so memory grows only linearly with them.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from vlatrace_jax.cka import grams
from vlatrace_jax.cka import inputs

_FEW_SAMPLES = 1000
_MOST_GRAM_ENTRIES = 2**29  # 2 GB.
# Permuting an entry of a Gram matrix takes about as long as so many products.
_PRODUCTS_PER_ENTRY = 32


def suit(layers: int, samples: int, width: int) -> bool:
  """Returns whether to resample features, and not their Gram matrices."""
  if samples <= max(_FEW_SAMPLES, 2 * width):
    return False
  is_quicker = width**2 <= _PRODUCTS_PER_ENTRY * samples
  return is_quicker or layers * samples**2 > _MOST_GRAM_ENTRIES


def unit(features: ArrayLike, debiased: bool) -> jax.Array:
  """Centres and normalizes, so that CKA is the `inner` product of two."""
  centred = grams.standardize(inputs.without_offset(features))[0]
  return centred / jnp.sqrt(norm(centred, debiased))[..., None, None]


def norm(centred: jax.Array, debiased: bool) -> jax.Array:
  """Returns the centred Gram matrix's norm, or NaN if it is only rounding."""
  squared = inner(centred, centred, debiased)
  above_rounding = squared > grams.ROUNDING * inner(centred, centred, False)
  return jnp.where(above_rounding, jnp.sqrt(squared), jnp.nan)


def inner(a: jax.Array, b: jax.Array, debiased: bool) -> jax.Array:
  """Equals the inner product of centred Gram matrices, without forming them."""
  covariance = _covariance(a, b)
  total = grams.inner(covariance, covariance)
  if debiased:
    n = float(a.shape[-2])
    a_norms, b_norms = (a * a).sum(axis=-1), (b * b).sum(axis=-1)
    total -= n / (n - 2) * (a_norms * b_norms).sum(axis=-1)
    total += a_norms.sum(axis=-1) * b_norms.sum(axis=-1) / ((n - 1) * (n - 2))
  return total


def all_pairs(rows: jax.Array, columns: jax.Array, debiased: bool) -> jax.Array:
  """Returns `inner` of each layer with each other, `[..., rows, columns]`."""
  by_row = jax.lax.map(
    lambda row: inner(row[..., None, :, :], columns, debiased),
    jnp.moveaxis(rows, -3, 0),
  )
  return jnp.moveaxis(by_row, 0, -2)


def left_out(
  first: jax.Array, second: jax.Array, numbers: np.ndarray, debiased: bool
) -> jax.Array:
  """Returns CKA without each group in turn.

  Args:
    first: Centred features, `[..., samples, first_features]`.
    second: Likewise.
    numbers: Each sample's group, counted from 0.
    debiased: As for `linear_cka`.

  Returns:
    `[groups, ...]`.
  """
  batch = jnp.broadcast_shapes(first.shape[:-2], second.shape[:-2])
  first, second = (
    jnp.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:])
    for x in (first, second)
  )
  groups, members = _by_size(numbers)
  estimates = _left_out(first, second, numbers, groups, members, debiased)
  return estimates.T.reshape(-1, *batch)


def _by_size(numbers: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
  """Splits groups into classes of like size, so that padding at most doubles.

  Args:
    numbers: Each sample's group.

  Returns:
    For each class its groups, and their samples, `[groups, size]`. Those are
    padded with an index beyond the last sample.
  """
  sizes = np.bincount(numbers)
  order = np.append(np.argsort(numbers, kind="stable"), len(numbers))
  starts, classes = np.cumsum(sizes) - sizes, np.ceil(np.log2(sizes))
  groups = [np.flatnonzero(classes == one) for one in np.unique(classes)]
  members = []
  for some in groups:
    places = np.arange(sizes[some].max())
    is_member = places < sizes[some, None]
    members.append(order[np.where(is_member, starts[some, None] + places, -1)])
  return groups, members


@functools.partial(jax.jit, static_argnames="debiased")
def _left_out(
  first: jax.Array,
  second: jax.Array,
  numbers: jax.Array,
  groups: list[jax.Array],
  members: list[jax.Array],
  debiased: bool,
) -> jax.Array:
  hsic = functools.partial(
    _hsic_without_each,
    numbers=numbers,
    groups=groups,
    members=members,
    debiased=debiased,
  )

  def of_layer(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
    a, b = pair
    return hsic(a, b) / (jnp.sqrt(hsic(a, a)) * jnp.sqrt(hsic(b, b)))

  return jax.lax.map(of_layer, (first, second))


def _hsic_without_each(
  a: jax.Array,
  b: jax.Array,
  *,
  numbers: jax.Array,
  groups: list[jax.Array],
  members: list[jax.Array],
  debiased: bool,
) -> jax.Array:
  """Takes each group's share out of the sums over K = a a' and M = b b'."""
  count = sum(map(len, groups))

  def of_group(values: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(values, numbers, count)

  def of_others(values: jax.Array) -> jax.Array:
    return values.sum(axis=0) - of_group(values)

  def dot(x: jax.Array, y: jax.Array) -> jax.Array:
    return (x * y).sum(axis=-1)

  # The sum of K * M over the other samples: all of it, less the group's rows
  # and columns, plus the block where those cross.
  covariance = _covariance(a, b)
  total = grams.inner(covariance, covariance)
  total -= 2 * of_group(dot(grams.einsum("sp,pq->sq", a, covariance), b))
  for some, rows in zip(groups, members, strict=True):
    blocks = (x.at[rows].get(mode="fill", fill_value=0) for x in (a, b))
    total = total.at[some].add(_within_groups(*blocks))

  # Features are centred, so the others' sum is the negative of the group's.
  a_sums, b_sums = of_group(a), of_group(b)
  row_products = dot(grams.einsum("gp,pq->gq", a_sums, covariance), b_sums)
  row_products -= of_group(dot(a, a_sums[numbers]) * dot(b, b_sums[numbers]))
  k_sum, m_sum = dot(a_sums, a_sums), dot(b_sums, b_sums)

  if debiased:  # It leaves out the diagonals.
    k_diagonal, m_diagonal = dot(a, a), dot(b, b)
    diagonal_products = of_others(k_diagonal * m_diagonal)
    total -= diagonal_products
    row_products += diagonal_products
    row_products += dot(a_sums, of_others(a * m_diagonal[:, None]))
    row_products += dot(b_sums, of_others(b * k_diagonal[:, None]))
    k_sum -= of_others(k_diagonal)
    m_sum -= of_others(m_diagonal)

  kept = of_others(jnp.ones(len(a), a.dtype))
  total -= 2 * row_products / (kept - 2 * debiased)
  return total + k_sum * m_sum / ((kept - debiased) * (kept - 2 * debiased))


def _within_groups(a: jax.Array, b: jax.Array) -> jax.Array:
  """Returns each group's sum of K * M, given `[groups, size, features]`."""
  if a.shape[-2] ** 2 < a.shape[-1] * b.shape[-1]:
    return grams.inner(grams.linear(a), grams.linear(b))
  covariance = _covariance(a, b)
  return grams.inner(covariance, covariance)


def _covariance(a: jax.Array, b: jax.Array) -> jax.Array:
  return grams.einsum("...sp,...sq->...pq", a, b)
