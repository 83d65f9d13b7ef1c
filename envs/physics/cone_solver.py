"""MuJoCo's constraint problem with elliptic cones, by Newton's method.

MJX's solver builds a matrix of rows by rows, in a Python loop over contacts,
which is too slow for the hundreds of contacts of a bowl on a plate. Here every
contact has four rows, and each row is divided by the root of its softness. A
contact's cost is then half its squared distance from a circular cone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

CONTACT_ROWS = 4
_MOST_ITERATIONS, _MOST_LINE_STEPS = 100, 20
_TOLERANCE = 1e-7  # On the fall in cost, about as in MuJoCo.
_LINE_TOLERANCE = 0.01
_RIDGE = 1e-6  # Keeps a stiff Hessian positive in single precision.
_TINY = 1e-15


class Problem(NamedTuple):
  """One substep's constraints. Contacts' rows come last.

  Attributes:
    mass: `[dofs, dofs]`.
    free: The acceleration that there would be without constraints.
    jacobian: `[rows, dofs]`.
    wanted: Each row's reference acceleration.
    stiffness: The inverse of each row's softness.
    friction_loss: Of each row before the contacts'; 0 for a joint's limit.
    slope: Each contact's friction over the root of `impratio`.
  """

  mass: Any
  free: Any
  jacobian: Any
  wanted: Any
  stiffness: Any
  friction_loss: Any
  slope: Any


def solve(problem: Problem, warmstart: jax.Array) -> jax.Array:
  """Returns the acceleration, `[dofs]`."""
  mass, slope = problem.mass, problem.slope
  joints = len(problem.friction_loss)
  scale = jnp.sqrt(problem.stiffness)
  rows = problem.jacobian * scale[:, None]
  high = problem.friction_loss / scale[:joints]
  low = jnp.where(high > 0, -high, -jnp.inf)
  joint_rows = rows[:joints]
  contact_rows = rows[joints:].reshape(len(slope), CONTACT_ROWS, -1)

  def gradient(error: jax.Array) -> jax.Array:
    cones = jax.vmap(_beyond_cone)(
      error[joints:].reshape(len(slope), -1), slope
    )
    return jnp.concatenate([jnp.clip(error[:joints], low, high), cones.ravel()])

  def hessian(error: jax.Array) -> jax.Array:
    elastic = (error[:joints] > low) & (error[:joints] < high)
    roots = jax.vmap(_hessian_root)(
      error[joints:].reshape(len(slope), -1), slope
    )
    terms = [
      roots[:, :, row, None] * contact_rows[:, None, row]
      for row in range(CONTACT_ROWS)
    ]
    cones = sum(terms[1:], terms[0]).reshape(-1, len(mass))
    total = mass + (joint_rows.T * elastic) @ joint_rows + cones.T @ cones
    return total * (1 + _RIDGE * jnp.eye(len(mass)))

  def improve(state: Any) -> Any:
    count, _, acceleration, error = state
    inertial = mass @ (acceleration - problem.free)
    uphill = inertial + gradient(error) @ rows
    factor = jax.scipy.linalg.cho_factor(hessian(error), lower=True)
    step = -jax.scipy.linalg.cho_solve(factor, uphill)
    change, curvature = rows @ step, step @ mass @ step
    descent, before = step @ uphill, gradient(error)

    def derivative(length: jax.Array) -> jax.Array:
      pushed = change @ (gradient(error + length * change) - before)
      return descent + length * curvature + pushed

    length = _root(derivative, -_LINE_TOLERANCE * descent)
    moved = acceleration + length * step, error + length * change
    return count + 1, -descent, *moved

  def unfinished(state: Any) -> jax.Array:
    return (state[0] < _MOST_ITERATIONS) & (state[1] > _TOLERANCE)

  start = 0, jnp.inf, warmstart, rows @ warmstart - problem.wanted * scale
  return jax.lax.while_loop(unfinished, improve, start)[2]


def _zones(error: jax.Array, slope: jax.Array) -> tuple[jax.Array, ...]:
  """Returns the tangent's length, and whether a contact sticks or slides."""
  tangent = jnp.sqrt(jnp.sum(error[1:] ** 2) + _TINY**2)
  sticks = slope * error[0] + tangent <= 0
  return tangent, sticks, ~sticks & (error[0] < slope * tangent)


def _beyond_cone(error: jax.Array, slope: jax.Array) -> jax.Array:
  """Returns `error` less its nearest point in the cone."""
  tangent, sticks, slides = _zones(error, slope)
  inward = jnp.append(1.0, -slope * error[1:] / tangent)
  depth = (error[0] - slope * tangent) / (1 + slope**2)
  return jnp.where(sticks, error, jnp.where(slides, depth * inward, 0.0))


def _hessian_root(error: jax.Array, slope: jax.Array) -> jax.Array:
  """Returns B for a Hessian of BᵀB, which rounding cannot make indefinite."""
  tangent, sticks, slides = _zones(error, slope)
  along = error[1:] / tangent
  bend = jnp.sqrt(jnp.maximum(slope * (slope - error[0] / tangent), 0))
  across = bend * (jnp.eye(3) - jnp.outer(along, along))
  root = jnp.vstack(
    [jnp.append(1.0, -slope * along), jnp.pad(across, [(0, 0), (1, 0)])]
  ) / jnp.sqrt(1 + slope**2)
  return jnp.where(sticks, jnp.eye(CONTACT_ROWS), jnp.where(slides, root, 0.0))


def _root(
  rising: Callable[[jax.Array], jax.Array], tolerance: jax.Array
) -> jax.Array:
  """Finds the positive root of a rising function, by bracketed Newton steps."""

  def narrow(state: Any) -> Any:
    count, _, point, low, high = state
    value, slope = jax.jvp(rising, (point,), (jnp.ones_like(point),))
    low = jnp.where(value < 0, point, low)
    high = jnp.where(value < 0, high, point)
    newton = point - value / jnp.maximum(slope, _TINY)
    inside = (newton > low) & (newton < high)
    fallback = jnp.minimum((low + high) / 2, 2 * point)
    found = jnp.abs(value) <= tolerance
    point = jnp.where(found, point, jnp.where(inside, newton, fallback))
    return count + 1, found, point, low, high

  start = 0, False, *jnp.array([1.0, 0.0, jnp.inf], tolerance.dtype)
  _, found, point, low, _ = jax.lax.while_loop(
    lambda state: (state[0] < _MOST_LINE_STEPS) & ~state[1], narrow, start
  )
  return jnp.where(found, point, low)
