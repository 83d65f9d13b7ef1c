"""Tests between two runs, beyond the paired rates that `stats` compares."""

from collections.abc import Sequence
import math
from typing import NamedTuple

import numpy as np
from scipy import stats as scipy_stats

from vlatrace_jax import stats


class Difference(NamedTuple):
  """The second value less the first, its 95% interval and a two-sided p."""

  difference: float
  low: float
  high: float
  p: float


def of_rates(
  first_successes: int,
  first_episodes: int,
  second_successes: int,
  second_episodes: int,
) -> Difference:
  """Compares separate samples, by Fisher's test and Newcombe's interval."""
  first, second = (
    first_successes / first_episodes,
    second_successes / second_episodes,
  )
  first_low, first_high = stats.wilson(first_successes, first_episodes)
  second_low, second_high = stats.wilson(second_successes, second_episodes)
  table = [
    [first_successes, first_episodes - first_successes],
    [second_successes, second_episodes - second_successes],
  ]
  return Difference(
    second - first,
    low=second - first - math.hypot(second - second_low, first_high - first),
    high=second - first + math.hypot(second_high - second, first - first_low),
    p=float(scipy_stats.fisher_exact(table).pvalue),
  )


def of_drops(
  first: Sequence[int], second: Sequence[int], *, is_paired: bool
) -> Difference:
  """Compares two drops from a baseline, by Student's t.

  Args:
    first: For each start, 1 for a lost success, -1 for a gained one, else 0.
      There must be two or more.
    second: The same of the other run.
    is_paired: Whether those are the same starts, in the same order.

  Returns:
    The second drop less the first, from -2 to 2.
  """
  if is_paired:
    mean, variance = _adjusted(np.subtract(second, first))
  else:
    (first_mean, first_variance), (mean, variance) = map(
      _adjusted, (first, second)
    )
    mean, variance = mean - first_mean, variance + first_variance
  student = scipy_stats.t(min(len(first), len(second)) - 1)
  error = math.sqrt(variance)
  half = student.isf(stats.ALPHA / 2) * error
  observed = float(np.mean(second) - np.mean(first))
  return Difference(
    observed,
    low=min(max(mean - half, -2), observed),
    high=max(min(mean + half, 2), observed),
    p=float(2 * student.sf(abs(mean) / error)),
  )


def _adjusted(values: Sequence[int] | np.ndarray) -> tuple[float, float]:
  """Returns a mean and its variance, with one made-up value on either side.

  Without those, starts that all end alike would give an interval of no width
  (Bonett and Price, 2012).

  Args:
    values: One for each start.
  """
  padded = np.append(values, [-1, 1])
  return float(padded.mean()), float(padded.var() / len(padded))
