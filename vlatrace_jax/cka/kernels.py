"""CKA of two representations, and of stacks of layers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlatrace_jax import errors
from vlatrace_jax.cka import grams
from vlatrace_jax.cka import inputs

_MATRIX = ("samples", "features")
_LAYERS = ("...", "layers", *_MATRIX)


def _jit(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
  return inputs.takes_features(jax.jit(function, static_argnames="debiased"))


@_jit
def linear_cka(
  x: ArrayLike, y: ArrayLike, *, debiased: bool = False
) -> jax.Array:
  """Measures how alike two representations of the same samples are.

  Args:
    x: Features, `[samples, x_features]`.
    y: Features, `[samples, y_features]`.
    debiased: Whether to use the unbiased estimator of HSIC. The biased one is
      near 1 for any two representations with more features than samples.

  Returns:
    Linear CKA, in [0, 1]; if debiased, in [-1, 1]. NaN for constant features.
  """
  grams.check(x, y, _MATRIX, debiased=debiased)
  return _linear(x, y, debiased)


@_jit
def rbf_cka(x: ArrayLike, y: ArrayLike, *, debiased: bool = False) -> jax.Array:
  """Measures CKA with a Gaussian kernel as wide as the median distance.

  Args:
    x: Features, `[samples, x_features]`.
    y: Features, `[samples, y_features]`.
    debiased: As for `linear_cka`.

  Returns:
    CKA. NaN where most pairs of samples are equal, since that median is zero.
  """
  grams.check(x, y, _MATRIX, debiased=debiased)
  units = [grams.unit(_gaussian(features), debiased) for features in (x, y)]
  return grams.bounded(grams.inner(*units), debiased)


@_jit
def layerwise(
  x: ArrayLike, y: ArrayLike, *, debiased: bool = False
) -> jax.Array:
  """Compares each layer of `x` with the same layer of `y`.

  Args:
    x: `[..., layers, samples, x_features]`.
    y: `[..., layers, samples, y_features]`. Leading axes broadcast.
    debiased: As for `linear_cka`.

  Returns:
    Linear CKA, `[..., layers]`.
  """
  grams.check(x, y, _LAYERS, debiased=debiased)
  if jnp.shape(x)[-3] != jnp.shape(y)[-3]:
    raise errors.UserError(
      f"x has {jnp.shape(x)[-3]} layers and y has {jnp.shape(y)[-3]}. Choose "
      "matching layers, or use `pairwise`."
    )
  return _linear(x, y, debiased)


@_jit
def pairwise(
  x: ArrayLike, y: ArrayLike | None = None, *, debiased: bool = False
) -> jax.Array:
  """Compares every layer of `x` with every layer of `y`.

  Args:
    x: `[..., x_layers, samples, x_features]`.
    y: `[..., y_layers, samples, y_features]`; by default `x`.
    debiased: As for `linear_cka`.

  Returns:
    Linear CKA, `[..., x_layers, y_layers]`.
  """
  grams.check(x, x if y is None else y, _LAYERS, debiased=debiased)
  rows = grams.of_features(x, debiased)
  columns = rows if y is None else grams.of_features(y, debiased)
  return grams.bounded(grams.all_pairs(rows, columns), debiased)


@_jit
def drift(x: ArrayLike, *, debiased: bool = False) -> jax.Array:
  """Compares checkpoints layer by layer, and averages over the layers.

  Args:
    x: `[..., checkpoints, layers, samples, features]`.
    debiased: As for `linear_cka`.

  Returns:
    Mean linear CKA, `[..., checkpoints, checkpoints]`; 1 is no drift.
  """
  grams.check(x, x, ("...", "checkpoints", *_LAYERS[1:]), debiased=debiased)
  by_layer = pairwise(jnp.swapaxes(x, -4, -3), debiased=debiased)
  return by_layer.mean(axis=-3)


def _linear(x: ArrayLike, y: ArrayLike, debiased: bool) -> jax.Array:
  samples, p, q = jnp.shape(x)[-2], jnp.shape(x)[-1], jnp.shape(y)[-1]
  # Multiply over samples or over features, whichever costs less.
  if samples * (p + q) <= p * p + p * q + q * q:
    units = [grams.of_features(features, debiased) for features in (x, y)]
    return grams.bounded(grams.inner(*units), debiased)
  a, b = grams.standardize(x)[0], grams.standardize(y)[0]
  norms = _norm(a, debiased) * _norm(b, debiased)
  return grams.bounded(_hsic(a, b, debiased) / norms, debiased)


def _norm(a: jax.Array, debiased: bool) -> jax.Array:
  squared = _hsic(a, a, debiased)
  above_rounding = squared > grams.ROUNDING * _hsic(a, a, debiased=False)
  return jnp.where(above_rounding, jnp.sqrt(squared), jnp.nan)


def _hsic(a: jax.Array, b: jax.Array, debiased: bool) -> jax.Array:
  """Equals the inner product of centred Gram matrices, without forming them."""
  covariance = grams.einsum("...sp,...sq->...pq", a, b)
  total = grams.inner(covariance, covariance)
  if debiased:
    n = float(a.shape[-2])
    a_norms, b_norms = (a * a).sum(axis=-1), (b * b).sum(axis=-1)
    total -= n / (n - 2) * (a_norms * b_norms).sum(axis=-1)
    total += a_norms.sum(axis=-1) * b_norms.sum(axis=-1) / ((n - 1) * (n - 2))
  return total


def _gaussian(features: ArrayLike) -> jax.Array:
  products = grams.linear(grams.standardize(features)[0])
  norms = jnp.diag(products)
  squared = jnp.maximum(norms[:, None] + norms - 2 * products, 0)
  return jnp.exp(-squared / (2 * jnp.median(squared)))
