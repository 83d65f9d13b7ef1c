"""What linear CKA would be by chance, and how far another sample could move it.

Samples that share a task or an episode are alike, so whole groups are permuted
and drawn. None is drawn twice: a repeated row aligns with itself in any two
representations.
"""

from collections.abc import Hashable, Sequence
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.cka import features
from vlatrace_jax.cka import grams
from vlatrace_jax.cka import kernels

FEWEST_FOR_A_FLOOR, FEWEST_FOR_AN_INTERVAL = 4, 5  # Groups.

_AXES = ("...", "samples", "features")
_NORMAL_975 = 1.959964

Groups = Sequence[Hashable] | np.ndarray | None


class Form(NamedTuple):
  """How representations are held while they are resampled.

  Attributes:
    is_features: Whether they stay features. Otherwise they are Gram matrices.
    debiased: As for `linear_cka`.
  """

  is_features: bool
  debiased: bool

  def of(self, x: ArrayLike) -> jax.Array:
    """Returns the `unit` of features, `[..., samples, features]`."""
    convert = features.unit if self.is_features else grams.of_features
    return convert(x, self.debiased)

  def unit(self, held: jax.Array) -> jax.Array:
    """Centres and normalizes, so that CKA is the `inner` product of two."""
    normalize = features.unit if self.is_features else grams.unit
    return normalize(held, self.debiased)

  def inner(self, first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the CKA of two units."""
    if self.is_features:
      return features.inner(first, second, self.debiased)
    return grams.inner(first, second)

  def all_pairs(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns `inner` of each layer with each other, `[..., rows, columns]`."""
    if self.is_features:
      return features.all_pairs(rows, columns, self.debiased)
    return grams.all_pairs(rows, columns)

  def select(self, held: jax.Array, members: jax.Array) -> jax.Array:
    """Returns some of the samples, in their order."""
    rows = held[..., members.ravel(), :]
    return rows if self.is_features else rows[..., members.ravel()]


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
    groups: Each sample's task or episode, on the host. By default samples
      are independent. Of unequal groups, equal parts are permuted, and the
      draws are moved by as much as the whole's CKA differs from theirs.
    debiased: As for `linear_cka`.
    draws: How many permutations.

  Returns:
    `[draws, ...]`. A value above 95% of these is more than chance.
  """
  grams.check(x, y, _AXES, debiased=debiased)
  numbers = _numbers(groups, jnp.shape(x)[-2], least=FEWEST_FOR_A_FLOOR)
  form = _form_for(x, y, debiased)
  return permuted(key, form.of(x), form.of(y), numbers, form=form, draws=draws)


def permuted(
  key: jax.Array,
  first: jax.Array,
  second: jax.Array,
  groups: Groups,
  *,
  form: Form,
  draws: int,
  all_pairs: bool = False,
) -> jax.Array:
  """Does `permutation_floor` for what `form.unit` returned."""
  errors.check_count("draws", draws)
  numbers = _numbers(groups, first.shape[-2], least=FEWEST_FOR_A_FLOOR)
  keys = jax.random.split(key, draws)
  return _permuted(keys, first, second, _balance(numbers), form, all_pairs)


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
  keys = jax.random.split(key, errors.check_count("draws", draws))
  return _of_noise(keys, (jnp.shape(x)[-2:], jnp.shape(y)[-2:]), debiased)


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
  numbers = _numbers(groups, jnp.shape(x)[-2], least=FEWEST_FOR_AN_INTERVAL)
  form = _form_for(x, y, debiased)
  first, second = form.of(x), form.of(y)
  estimates = left_out(first, second, numbers, form=form)
  return jackknife(form.inner(first, second), estimates, debiased=debiased)


def left_out(
  first: jax.Array, second: jax.Array, groups: Groups, *, form: Form
) -> jax.Array:
  """Returns CKA of two of `form.unit` without each group, `[groups, ...]`."""
  numbers = _numbers(groups, first.shape[-2], least=FEWEST_FOR_AN_INTERVAL)
  if form.is_features:
    return features.left_out(first, second, numbers, form.debiased)
  kept = numbers != np.arange(numbers.max() + 1)[:, None]
  return _on_subsets(first, second, kept.astype(np.float32), form.debiased)


def jackknife(
  estimate: jax.Array, estimates: jax.Array, *, debiased: bool
) -> tuple[jax.Array, jax.Array]:
  """Returns an interval's ends, given what `left_out` returned."""
  freedom = len(estimates) - 1
  reach = _student_975(freedom) * jnp.sqrt(freedom * estimates.var(axis=0))
  return (
    grams.bounded(estimate - reach, debiased),
    grams.bounded(estimate + reach, debiased),
  )


def _form_for(x: ArrayLike, y: ArrayLike, debiased: bool) -> Form:
  is_features = all(
    features.suit(math.prod(shape[:-2]), *shape[-2:])
    for shape in (jnp.shape(x), jnp.shape(y))
  )
  return Form(is_features, debiased)


def _numbers(groups: Groups, samples: int, *, least: int) -> np.ndarray:
  """Returns each sample's group, counted from 0."""
  labels = np.arange(samples) if groups is None else np.asarray(groups)
  if labels.shape != (samples,):
    raise errors.UserError(
      f"groups has shape {labels.shape}; give one label for each of the "
      f"{samples} samples."
    )
  distinct, numbers = np.unique(labels, return_inverse=True)
  if len(distinct) < least:
    raise errors.UserError(
      f"Too few groups to resample: {len(distinct)}. Use {least} or more."
    )
  return numbers


def _balance(numbers: np.ndarray) -> np.ndarray:
  """Returns the most samples that make equal groups, `[groups, size]`."""
  sizes = np.bincount(numbers)
  ranked = np.sort(sizes)[::-1]
  totals = ranked * np.arange(1, len(ranked) + 1)
  # A few large groups would have few arrangements, and so a high floor.
  totals[: max(FEWEST_FOR_A_FLOOR, len(ranked) // 2) - 1] = 0
  size = ranked[totals.argmax()]
  order, starts = np.argsort(numbers, kind="stable"), np.cumsum(sizes) - sizes
  return order[starts[sizes >= size, None] + np.arange(size)]


@functools.partial(jax.jit, static_argnames=("form", "all_pairs"))
def _permuted(
  keys: jax.Array,
  first: jax.Array,
  second: jax.Array,
  members: jax.Array,
  form: Form,
  all_pairs: bool,
) -> jax.Array:
  compare = form.all_pairs if all_pairs else form.inner
  whole = compare(first, second)
  uneven = members.size < first.shape[-2]
  first, second = form.select(first, members), form.select(second, members)
  if uneven:
    first, second = form.unit(first), form.unit(second)
  # Only equal groups can be permuted. Shift their draws by the difference from
  # all the samples' CKA, so that comparing with that gives the same verdict.
  shift = whole - compare(first, second) if uneven else 0
  places = jnp.arange(members.size).reshape(members.shape)

  def draw(key: jax.Array) -> jax.Array:
    order = jax.random.permutation(key, places)
    return compare(first, form.select(second, order))

  # One draw at a time, so that memory does not grow with their number.
  return grams.bounded(jax.lax.map(draw, keys) + shift, form.debiased)


@functools.partial(jax.jit, static_argnames=("shapes", "debiased"))
def _of_noise(
  keys: jax.Array, shapes: tuple[tuple[int, ...], ...], debiased: bool
) -> jax.Array:
  def draw(key: jax.Array) -> jax.Array:
    noises = map(jax.random.normal, jax.random.split(key), shapes)
    return kernels.linear_cka(*noises, debiased=debiased)

  return jax.lax.map(draw, keys)


@functools.partial(jax.jit, static_argnames="debiased")
def _on_subsets(
  first: jax.Array, second: jax.Array, kept: jax.Array, debiased: bool
) -> jax.Array:
  """Returns CKA on each row's samples, from sums that need no new centring."""
  count = kept.sum(axis=1)

  def row_sums(gram: jax.Array) -> jax.Array:
    return grams.einsum("gj,...ij->...gi", kept, gram) * kept

  def hsic(k: jax.Array, m: jax.Array) -> jax.Array:
    a, b = row_sums(k), row_sums(m)
    total = row_sums(k * m).sum(axis=-1)
    total -= 2 * (a * b).sum(axis=-1) / (count - 2 * debiased)
    pairs = (count - debiased) * (count - 2 * debiased)
    return total + a.sum(axis=-1) * b.sum(axis=-1) / pairs

  norms = jnp.sqrt(hsic(first, first)) * jnp.sqrt(hsic(second, second))
  return jnp.moveaxis(hsic(first, second) / norms, -1, 0)


def _student_975(freedom: int) -> float:
  """Student's quantile, by Abramowitz and Stegun 26.7.5; JAX has none."""
  z = _NORMAL_975
  return (
    z
    + (z**3 + z) / (4 * freedom)
    + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * freedom**3)
  )
