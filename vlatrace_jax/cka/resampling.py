"""What linear CKA would be by chance, and how far another sample could move it.

Samples that share a task or an episode are alike, so whole groups are permuted
and drawn. None is drawn twice: a repeated row aligns with itself in any two
representations.
"""

from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.cka import grams

_AXES = ("...", "samples", "features")
_NORMAL_975 = 1.959964

Groups = Sequence[Hashable] | np.ndarray | None


def permutation_floor(
  key: jax.Array,
  x: ArrayLike,
  y: ArrayLike,
  *,
  groups: Groups = None,
  debiased: bool = False,
  draws: int = 200,
) -> jax.Array:
  """Returns CKA after pairing each group of `x` with a random group of `y`.

  Args:
    key: A random key.
    x: `[..., samples, x_features]`.
    y: `[..., samples, y_features]`.
    groups: Each sample's task or episode, on the host. Groups must be of equal
      size. By default samples are independent.
    debiased: As for `linear_cka`.
    draws: How many permutations.

  Returns:
    `[draws, ...]`. A value above 95% of these is more than chance.
  """
  grams.check(x, y, _AXES, debiased=debiased)
  members = _members(groups, jnp.shape(x)[-2], least=4)
  first, second = (grams.of_features(f, debiased) for f in (x, y))
  first = _select(first, members)

  def permuted(key: jax.Array) -> jax.Array:
    return grams.inner(
      first, _select(second, jax.random.permutation(key, members))
    )

  return grams.bounded(_repeat(permuted, key, draws), debiased)


def random_floor(
  key: jax.Array,
  x: ArrayLike,
  y: ArrayLike,
  *,
  debiased: bool = False,
  draws: int = 20,
) -> jax.Array:
  """Returns the CKA of independent Gaussian noise in the shapes of `x` and `y`.

  Args:
    key: A random key.
    x: `[..., samples, x_features]`. Only the last two sizes are used.
    y: `[..., samples, y_features]`. Likewise.
    debiased: As for `linear_cka`.
    draws: How many pairs of noise.

  Returns:
    `[draws]`.
  """
  grams.check(x, y, _AXES, debiased=debiased)

  def of_noise(key: jax.Array) -> jax.Array:
    first, second = (
      grams.of_features(jax.random.normal(part, jnp.shape(f)[-2:]), debiased)
      for part, f in zip(jax.random.split(key), (x, y), strict=True)
    )
    return grams.inner(first, second)

  return grams.bounded(_repeat(of_noise, key, draws), debiased)


def interval(
  x: ArrayLike, y: ArrayLike, *, groups: Groups = None, debiased: bool = False
) -> tuple[jax.Array, jax.Array]:
  """Returns a 95% jackknife interval, from leaving out each group in turn.

  It is for the estimator's mean over samples of this size. So it does not
  remove the biased estimator's bias, nor the floor that groups bring.

  Args:
    x: `[..., samples, x_features]`.
    y: `[..., samples, y_features]`.
    groups: As for `permutation_floor`.
    debiased: As for `linear_cka`.

  Returns:
    The lower and upper ends, `[...]` each.
  """
  grams.check(x, y, _AXES, debiased=debiased)
  members = _members(groups, jnp.shape(x)[-2], least=5)
  count = len(members)
  both = [grams.linear(grams.standardize(f)[0]) for f in (x, y)]

  def of(chosen: jax.Array) -> jax.Array:
    return grams.inner(
      *(grams.unit(_select(g, chosen), debiased) for g in both)
    )

  def without(group: jax.Array) -> jax.Array:
    return of(jnp.roll(members, -group, axis=0)[1:])

  left_out = jax.lax.map(without, jnp.arange(count))
  reach = _student_975(count - 1) * jnp.sqrt((count - 1) * left_out.var(axis=0))
  estimate = of(members)
  return (
    grams.bounded(estimate - reach, debiased),
    grams.bounded(estimate + reach, debiased),
  )


def _members(groups: Groups, samples: int, *, least: int) -> jax.Array:
  """Returns the samples of each group, `[groups, size]`."""
  labels = np.arange(samples) if groups is None else np.asarray(groups)
  if labels.shape != (samples,):
    raise errors.UserError(
      f"groups has shape {labels.shape}; give one label for each of the "
      f"{samples} samples."
    )
  _, numbers, sizes = np.unique(labels, return_inverse=True, return_counts=True)
  if len(sizes) < least:
    raise errors.UserError(
      f"Too few groups to resample: {len(sizes)}. Use {least} or more."
    )
  if sizes.min() != sizes.max():
    raise errors.UserError(
      f"Groups have from {sizes.min()} to {sizes.max()} samples, so they "
      "cannot stand in for one another. Take the same number from each."
    )
  return jnp.asarray(np.argsort(numbers, kind="stable").reshape(len(sizes), -1))


def _select(gram: jax.Array, members: jax.Array) -> jax.Array:
  return gram[..., members.ravel(), :][..., members.ravel()]


def _repeat(
  draw: Callable[[jax.Array], jax.Array], key: jax.Array, draws: int
) -> jax.Array:
  """Draws one at a time, so that memory does not grow with their number."""
  errors.check_count("draws", draws)
  return jax.lax.map(draw, jax.random.split(key, draws))


def _student_975(freedom: int) -> float:
  """Student's quantile, by Abramowitz and Stegun 26.7.5; JAX has none."""
  z = _NORMAL_975
  return (
    z
    + (z**3 + z) / (4 * freedom)
    + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * freedom**3)
  )
