"""CKA of two representations, and of stacks of layers."""

from collections.abc import Callable
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlatrace_jax import errors
from vlatrace_jax.cka import features as features_lib
from vlatrace_jax.cka import grams
from vlatrace_jax.cka import inputs
from vlatrace_jax.cka import strips

_MATRIX = ("samples", "features")
_LAYERS = ("...", "layers", *_MATRIX)
_GRAM_ENTRIES_AT_ONCE = 2**24  # 64 MB.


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
  other = x if y is None else y
  grams.check(x, other, _LAYERS, debiased=debiased)
  *x_batch, x_layers, samples, p = jnp.shape(x)
  *y_batch, y_layers, _, q = jnp.shape(other)
  matrices = math.prod(x_batch) * x_layers + math.prod(y_batch) * y_layers
  if matrices * samples**2 <= _GRAM_ENTRIES_AT_ONCE:
    rows = grams.of_features(x, debiased)
    columns = rows if y is None else grams.of_features(y, debiased)
    return grams.bounded(grams.all_pairs(rows, columns), debiased)
  # Multiply over samples or over features, whichever costs less.
  if x_layers * y_layers * p * q <= samples * (x_layers * p + y_layers * q):
    rows = features_lib.unit(x, debiased)
    columns = rows if y is None else features_lib.unit(y, debiased)
    table = features_lib.all_pairs(rows, columns, debiased)
  else:
    size = max(1, _GRAM_ENTRIES_AT_ONCE // (matrices * samples))
    table = strips.all_pairs(x, y, debiased=debiased, size=size)
  return grams.bounded(table, debiased)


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
  norms = features_lib.norm(a, debiased) * features_lib.norm(b, debiased)
  return grams.bounded(features_lib.inner(a, b, debiased) / norms, debiased)


def _gaussian(features: ArrayLike) -> jax.Array:
  products = grams.linear(grams.standardize(features)[0])
  norms = jnp.diag(products)
  squared = jnp.maximum(norms[:, None] + norms - 2 * products, 0)
  return jnp.exp(-squared / (2 * jnp.median(squared)))
