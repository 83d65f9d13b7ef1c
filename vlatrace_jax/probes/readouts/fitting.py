"""Ridge regression, scored only on episodes that it was not fitted on."""

from collections.abc import Sequence
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

# Tried for each read-out. The states are standardized, so these fit any model.
_PENALTIES = np.logspace(-3, 4, 8, dtype=np.float32)
# A unit that varies by less than this share of its size is only rounding.
_ROUNDING = 1e-5
_BYTES_AT_ONCE = 2**28


class Fit(NamedTuple):
  """Read-outs of one variable. Leading axes are those of the states.

  Attributes:
    predictions: Each frame's, by a fit to other folds, `[..., frames, values]`.
    directions: From a fit to all frames, the least change of the standardized
      states that raises each value by 1, in the states' own units:
      `[..., values, width]`.
  """

  predictions: np.ndarray
  directions: np.ndarray


def fit(
  states: np.ndarray, variables: Sequence[np.ndarray], folds: np.ndarray
) -> list[Fit]:
  """Fits a read-out of each variable to each set of states.

  Each fold is predicted from all the others. Its penalty is the one that
  predicts the next fold best from the rest, so it never sees that fold.

  Args:
    states: `[..., frames, width]`, such as for each checkpoint and layer.
    variables: `[frames, values]` each.
    folds: The fold of each frame, from 0. There must be three or more.

  Returns:
    The read-outs of each variable.
  """
  *leading, frames, width = states.shape
  members = linalg.block_diag(*(np.ones((v.shape[1], 1)) for v in variables))
  bytes_each = 16 * (frames + len(_PENALTIES) * len(members)) * width
  predictions, directions = jax.device_get(
    _fit_each(
      states.reshape(-1, frames, width),
      np.concatenate(variables, axis=1, dtype=np.float32),
      members.astype(np.float32),
      folds,
      count=int(folds.max()) + 1,
      at_once=max(1, _BYTES_AT_ONCE // bytes_each),
    )
  )
  return [
    Fit(
      predictions[..., own].reshape(*leading, frames, -1),
      directions[:, own].reshape(*leading, -1, width),
    )
    for own in members.T > 0
  ]


def mean_of_other_folds(values: np.ndarray, folds: np.ndarray) -> np.ndarray:
  """Returns the prediction that needs no states, `[frames, values]`."""
  means = [values[folds != fold].mean(0) for fold in range(folds.max() + 1)]
  return np.stack(means)[folds]


@functools.partial(jax.jit, static_argnames=("count", "at_once"))
def _fit_each(
  states: jax.Array,
  values: jax.Array,
  members: jax.Array,
  folds: jax.Array,
  count: int,
  at_once: int,
) -> tuple[jax.Array, jax.Array]:
  held_out = folds == jnp.arange(count)[:, None]
  validating = jnp.roll(held_out, -1, axis=0)
  every_frame = jnp.ones((1, len(folds)), bool)
  # All fits in one loop, so that the solver is compiled once.
  fitted_on = jnp.concat([~held_out & ~validating, ~held_out, every_frame])

  def choose(errors: jax.Array) -> jax.Array:
    """Maps errors `[..., penalties, values]` to each variable's best."""
    return (errors @ members @ members.T).argmin(axis=-2, keepdims=True)

  def fit_one(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    ridge = functools.partial(_ridge, x, values)
    predicted, directions = jax.lax.map(ridge, fitted_on)
    trial, final = predicted[:count], predicted[count:-1]
    errors = ((trial - values) ** 2 * validating[:, None, :, None]).sum(axis=2)
    best = jnp.take_along_axis(final, choose(errors)[:, :, None], axis=1)[:, 0]
    overall = choose(errors.sum(axis=0))[..., None]
    return (
      jnp.where(held_out[..., None], best, 0).sum(axis=0),
      jnp.take_along_axis(directions[-1], overall, axis=0)[0],
    )

  with jax.default_matmul_precision("highest"):
    # This is `vmap`, over as many layers and checkpoints as fit in memory.
    return jax.lax.map(fit_one, states, batch_size=min(at_once, len(states)))


def _ridge(
  x: jax.Array, y: jax.Array, used: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Fits some frames with every penalty.

  Args:
    x: `[frames, width]`.
    y: `[frames, values]`.
    used: Which frames are fitted.

  Returns:
    Predictions of all frames, `[penalties, frames, values]`, and directions,
    `[penalties, values, width]`.
  """
  where = used[:, None]
  centre, spread = x.mean(axis=0, where=where), x.std(axis=0, where=where)
  size = jnp.maximum(jnp.abs(centre), jnp.abs(centre).mean())
  varies = spread > _ROUNDING * size
  z = jnp.where(varies, (x - centre) / jnp.where(varies, spread, 1), 0)
  offset = y.mean(axis=0, where=where)
  known, wanted = z * where, (y - offset) * where

  def solve(gram: jax.Array, right: jax.Array) -> jax.Array:
    scales, axes = jnp.linalg.eigh(gram)
    damped = jnp.maximum(scales, 0) + used.sum() * _PENALTIES[:, None]
    return axes @ ((axes.T @ right) / damped[..., None])

  if x.shape[1] <= len(x):
    weights = solve(known.T @ known, known.T @ wanted)
  else:  # The same weights, from the smaller matrix.
    weights = known.T @ solve(known @ known.T, wanted)
  squares = (weights**2).sum(axis=1, keepdims=True)
  directions = spread[:, None] * weights / jnp.where(squares > 0, squares, 1)
  return z @ weights + offset, directions.swapaxes(1, 2)
