"""Prepares NumPy features, which JAX would cut to 32 bits as they are."""

from collections.abc import Callable
import functools
from typing import Any, ParamSpec, TypeVar

import numpy as np

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def without_offset(features: Any) -> Any:
  """Subtracts each feature's least value while all its digits are there.

  JAX wraps int64 around at 2**31, and float32 rounds away small differences
  beside a large offset. CKA ignores offsets, so none of it changes.

  Args:
    features: `[..., samples, features]`.

  Returns:
    Floats, for a NumPy array that float32 may not hold. Anything else as it is.
  """
  if not isinstance(features, np.ndarray) or features.ndim < 2:
    return features
  is_whole = features.dtype.kind in "iu" and features.itemsize >= 4
  if not features.size or not (is_whole or features.dtype == np.float64):
    return features
  with np.errstate(invalid="ignore"):  # Infinite features give NaN later too.
    shifted = features - features.min(axis=-2, keepdims=True)
  if is_whole:  # A difference that wrapped around is exact as an unsigned one.
    shifted = shifted.view(f"u{shifted.itemsize}").astype(np.float64)
  return shifted


def takes_features(
  function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
  """Applies `without_offset` to the arguments of a compiled function."""

  @functools.wraps(function)
  def prepared(*args: Any, **kwargs: Any) -> Any:
    named = {name: without_offset(value) for name, value in kwargs.items()}
    return function(*map(without_offset, args), **named)

  return prepared
