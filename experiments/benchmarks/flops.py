"""Counts a program's matrix arithmetic. XLA's own count takes a loop once."""

from collections.abc import Callable
import math
from typing import Any

import jax
from jax.extend import core


def count(function: Callable[..., Any], *arguments: Any) -> int:
  """Returns the multiplications and additions in a call's matrix products."""
  return _count(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count(jaxpr: core.Jaxpr) -> int:
  total = 0
  for equation in jaxpr.eqns:
    name, parameters = equation.primitive.name, equation.params
    if name == "while":
      raise NotImplementedError(f"The cost of {name} is not counted.")
    if name == "dot_general":
      (summed, _), _ = parameters["dimension_numbers"]
      left: Any = equation.invars[0].aval
      result: Any = equation.outvars[0].aval
      total += 2 * result.size * math.prod(left.shape[axis] for axis in summed)
    if name == "conv_general_dilated":
      kernel: Any = equation.invars[1].aval
      output: Any = equation.outvars[0].aval
      channels = kernel.shape[parameters["dimension_numbers"].rhs_spec[0]]
      total += 2 * output.size * kernel.size // channels
    trips = parameters["length"] if name == "scan" else 1
    total += trips * sum(map(_count, core.jaxprs_in_params(parameters)))
  return total
