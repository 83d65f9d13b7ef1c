"""Minibatch CKA (Nguyen et al., 2021), in memory that does not grow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlatrace_jax import errors
from vlatrace_jax.cka import grams
from vlatrace_jax.cka import inputs


class Accumulator(NamedTuple):
  """Running sums for debiased linear CKA: a pytree to carry through steps.

  Batches must be drawn at random from the samples. Each is centred by itself,
  so what differs only between batches is not seen. A batch counts by its size.

  Attributes:
    sums: HSIC of x with y, x with x and y with y, `[..., 3]`.
    lost: What rounding has dropped from the sums so far.
    scales: The sizes of x and y that the sums are in units of, `[..., 2]`.
  """

  sums: jax.Array
  lost: jax.Array
  scales: jax.Array

  @classmethod
  def empty(cls, shape: tuple[int, ...] = ()) -> "Accumulator":
    """Starts the sums, for results of a shape such as `(layers,)`."""
    return cls(
      sums=jnp.zeros((*shape, 3), jnp.float32),
      lost=jnp.zeros((*shape, 3), jnp.float32),
      scales=jnp.zeros((*shape, 2), jnp.float32),
    )

  def add(self, x: ArrayLike, y: ArrayLike) -> "Accumulator":
    """Returns the sums with one more batch, `[..., samples, features]` each."""
    grams.check(x, y, ("...", "samples", "features"), debiased=True)
    shape = jnp.broadcast_shapes(jnp.shape(x)[:-2], jnp.shape(y)[:-2])
    if shape != self.sums.shape[:-1]:
      raise errors.UserError(
        f"The batch gives results of shape {shape}, and the accumulator holds "
        f"{self.sums.shape[:-1]}. Start it with Accumulator.empty({shape})."
      )
    return _add(self, x, y)

  def result(self) -> jax.Array:
    """Returns CKA in [-1, 1]; NaN with no batch, or for constant features."""
    xy, xx, yy = jnp.moveaxis(self.sums, -1, 0)
    return grams.bounded(xy / (jnp.sqrt(xx) * jnp.sqrt(yy)), debiased=True)


@inputs.takes_features
@jax.jit
def _add(state: Accumulator, x: ArrayLike, y: ArrayLike) -> Accumulator:
  (x, x_scale), (y, y_scale) = grams.standardize(x), grams.standardize(y)
  x_gram = grams.center(grams.linear(x), debiased=True)
  y_gram = grams.center(grams.linear(y), debiased=True)
  products = jnp.broadcast_arrays(
    grams.inner(x_gram, y_gram),
    grams.inner(x_gram, x_gram),
    grams.inner(y_gram, y_gram),
  )
  batch = jnp.stack(products, axis=-1) / (x.shape[-2] - 3)
  batch_scales = jnp.stack(jnp.broadcast_arrays(x_scale, y_scale), axis=-1)
  scales = jnp.maximum(state.scales, batch_scales)

  def in_new_units(sums: jax.Array, old_scales: jax.Array) -> jax.Array:
    ratios = (old_scales / jnp.where(scales > 0, scales, 1)) ** 2
    return sums * ratios[..., [0, 0, 1]] * ratios[..., [1, 0, 1]]

  # Kahan's summation: in float32, the millionth batch would barely register.
  before = in_new_units(state.sums, state.scales)
  step = in_new_units(batch, batch_scales) + in_new_units(
    state.lost, state.scales
  )
  sums = before + step
  return Accumulator(
    sums=sums.astype(jnp.float32),
    lost=(step - (sums - before)).astype(jnp.float32),
    scales=scales.astype(jnp.float32),
  )
