"""Gram matrices that keep their precision. Leading axes are batches."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlatrace_jax import errors
from vlatrace_jax.cka import inputs

# A sum that cancels to less than this share of its terms is rounding error.
ROUNDING = 1e-5
_CHUNK = 2**19

einsum = functools.partial(jnp.einsum, precision="highest")


def check(
  x: ArrayLike, y: ArrayLike, axes: tuple[str, ...], *, debiased: bool
) -> None:
  """Refuses shapes other than `axes`, which may begin with `...`."""
  batched = axes[0] == "..."
  for name, shape in (("x", jnp.shape(x)), ("y", jnp.shape(y))):
    rank = len(axes) - batched
    if len(shape) < rank or (len(shape) > rank and not batched) or 0 in shape:
      raise errors.UserError(
        f"{name} has shape {shape}; reshape it to [{', '.join(axes)}], with "
        "at least one of each."
      )
  samples, others = jnp.shape(x)[-2], jnp.shape(y)[-2]
  if samples != others:
    raise errors.UserError(
      f"x has {samples} samples and y has {others}. CKA compares the same "
      "samples, in the same order."
    )
  least = 4 if debiased else 3  # Any two samples align perfectly.
  if samples < least:
    raise errors.UserError(
      f"Too few samples: {'debiased ' * debiased}CKA needs {least} or more, "
      f"and got {samples}."
    )


def standardize(features: ArrayLike) -> tuple[jax.Array, jax.Array]:
  """Returns centred features of size one, and what they were divided by.

  Args:
    features: `[..., samples, features]`, of any real type.

  Returns:
    The features in at least float32, and their scale, `[...]`. Constant
    features give zeros and a scale of zero.
  """
  x = jnp.asarray(features)
  x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
  # Subtract a row first: that makes constant features exactly zero, which
  # subtracting their rounded mean would not.
  x -= x[..., :1, :]
  # CKA holds fourth powers, which would leave float32's range.
  scale = jax.lax.stop_gradient(jnp.abs(x).max(axis=(-2, -1), keepdims=True))
  x = (x - x.mean(axis=-2, keepdims=True)) / jnp.where(scale > 0, scale, 1)
  return x, scale[..., 0, 0]


def linear(standardized: jax.Array) -> jax.Array:
  """Returns the samples' inner products, `[..., samples, samples]`."""
  products = functools.partial(einsum, "...if,...jf->...ij")
  if math.prod(standardized.shape[-2:]) < _CHUNK // 4:
    return products(standardized, standardized)
  # The matrix is symmetric, so one of its quarters need not be computed.
  half = standardized.shape[-2] // 2
  first, second = standardized[..., :half, :], standardized[..., half:, :]
  top = products(first, standardized)
  bottom = [jnp.swapaxes(top[..., half:], -1, -2), products(second, second)]
  return jnp.concatenate([top, jnp.concatenate(bottom, axis=-1)], axis=-2)


def center(gram: jax.Array, debiased: bool) -> jax.Array:
  """Double-centres, or U-centres (Székely and Rizzo, 2014), a Gram matrix."""
  samples = gram.shape[-1]
  keep = 1 - debiased * jnp.eye(samples, dtype=gram.dtype)
  size = inner(gram, gram)
  gram *= keep
  means = gram.sum(axis=-1, keepdims=True) / (samples - 2 * debiased)
  means -= means.sum(axis=-2, keepdims=True) / (2 * (samples - debiased))
  centred = (gram - means - jnp.swapaxes(means, -1, -2)) * keep
  return (
    centred * (inner(centred, centred) > ROUNDING**2 * size)[..., None, None]
  )


def inner(first: jax.Array, second: jax.Array) -> jax.Array:
  """Returns the Frobenius inner product over the last two axes."""
  return (first * second).sum(axis=-1).sum(axis=-1)


def all_pairs(rows: jax.Array, columns: jax.Array) -> jax.Array:
  """Returns `inner` of each layer with each other, `[..., rows, columns]`."""
  # Row by row: one float32 sum over a whole matrix would lose digits.
  return einsum("...aij,...bij->...abi", rows, columns).sum(axis=-1)


def unit(gram: jax.Array, debiased: bool) -> jax.Array:
  """Centres and normalizes, so that CKA is the `inner` product of two."""
  centred = center(gram, debiased)
  return centred / jnp.sqrt(inner(centred, centred))[..., None, None]


@inputs.takes_features
@functools.partial(jax.jit, static_argnames="debiased")
def of_features(features: ArrayLike, debiased: bool) -> jax.Array:
  """Returns the `unit` Gram matrix of the linear kernel."""
  *batch, samples, width = jnp.shape(features)
  # A few matrices at a time stay in a CPU's cache, which is four times faster.
  units = jax.lax.map(
    lambda matrix: unit(linear(standardize(matrix)[0]), debiased),
    jnp.reshape(features, (-1, samples, width)),
    batch_size=min(math.prod(batch), -(-_CHUNK // (samples * width))),
  )
  return units.reshape(*batch, samples, samples)


def bounded(cka: jax.Array, debiased: bool) -> jax.Array:
  """Clips rounding errors to the estimator's range. NaN stays NaN."""
  return jnp.clip(cka, -1 if debiased else 0, 1)
