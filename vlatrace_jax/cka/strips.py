"""CKA of all pairs of layers, from a few rows of each Gram matrix at a time."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlatrace_jax.cka import grams


def all_pairs(
  x: ArrayLike, y: ArrayLike | None, *, debiased: bool, size: int
) -> jax.Array:
  """Does what `pairwise` does, in memory that is linear in the samples.

  Args:
    x: `[..., x_layers, samples, x_features]`.
    y: `[..., y_layers, samples, y_features]`, or None for `x`.
    debiased: As for `linear_cka`.
    size: How many rows of each Gram matrix are held at once.

  Returns:
    Linear CKA, `[..., x_layers, y_layers]`.
  """
  stacks = [grams.standardize(one)[0] for one in (x, y) if one is not None]
  offsets = [_offsets(stack, debiased) for stack in stacks]
  count = -(-stacks[0].shape[-2] // size)

  @jax.checkpoint  # Otherwise a gradient would keep every strip.
  def of_strip(rows: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    strips, squares = [], []
    for stack, offset in zip(stacks, offsets, strict=True):
      strip, its_squares = _strip(stack, offset, rows, debiased)
      strips.append(strip)
      squares.append(its_squares)
    return grams.all_pairs(strips[0], strips[-1]), squares

  products, squares = jax.tree.map(
    lambda by_strip: by_strip.sum(axis=0),
    jax.lax.map(of_strip, jnp.arange(count * size).reshape(count, size)),
  )
  norms = [
    jnp.sqrt(jnp.where(after > grams.ROUNDING**2 * before, after, jnp.nan))
    for before, after in squares
  ]
  return products / (norms[0][..., :, None] * norms[-1][..., None, :])


def _offsets(centred: jax.Array, debiased: bool) -> jax.Array:
  """Returns what `grams.center` takes from each row and column."""
  samples = centred.shape[-2]
  if not debiased:
    return jnp.zeros(centred.shape[:-1], centred.dtype)
  # A row sums to zero, so without its diagonal it sums to the negative of that.
  means = -(centred * centred).sum(axis=-1) / (samples - 2)
  return means - means.sum(axis=-1, keepdims=True) / (2 * (samples - 1))


def _strip(
  centred: jax.Array, offsets: jax.Array, rows: jax.Array, debiased: bool
) -> tuple[jax.Array, jax.Array]:
  """Returns centred rows, and their sums of squares before and after."""
  samples = centred.shape[-2]
  is_real = (rows < samples)[:, None]  # The last strip runs past the end.
  keep = is_real & ~(debiased & (rows[:, None] == jnp.arange(samples)))
  rows = jnp.minimum(rows, samples - 1)
  gram = grams.einsum("...if,...jf->...ij", centred[..., rows, :], centred)
  strip = (gram - offsets[..., rows, None] - offsets[..., None, :]) * keep
  squares = [grams.inner(gram * is_real, gram), grams.inner(strip, strip)]
  return strip, jnp.stack(squares)
