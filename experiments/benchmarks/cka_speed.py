"""Layerwise CKA at the size of OpenVLA, beside the paper's formula in NumPy."""

import statistics
import timeit
from typing import NamedTuple

import numpy as np

from vlatrace_jax import cka

SHAPE = (32, 200, 4096)


class Comparison(NamedTuple):
  """Seconds on each side, and the largest difference between their results."""

  formula: float
  ours: float
  difference: float


def measure(shape: tuple[int, int, int] = SHAPE) -> Comparison:
  """Times both on the same host arrays, leaving out compilation."""
  x, y = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
  y += x
  results = np.asarray(cka.layerwise(x, y))
  ours = timeit.repeat(
    lambda: np.asarray(cka.layerwise(x, y)), number=1, repeat=5
  )
  started = timeit.default_timer()
  expected = [_formula(a, b) for a, b in zip(x, y, strict=True)]
  formula = timeit.default_timer() - started
  difference = float(np.abs(results - expected).max())
  return Comparison(formula, statistics.median(ours), difference)


def _formula(x: np.ndarray, y: np.ndarray) -> float:
  """In float64, as in the authors' toolkit."""
  x, y = (f - f.mean(axis=0, dtype=np.float64) for f in (x, y))
  norm = np.linalg.norm
  return float(norm(x.T @ y) ** 2 / (norm(x.T @ x) * norm(y.T @ y)))
