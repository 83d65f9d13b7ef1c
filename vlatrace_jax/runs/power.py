"""What a sweep of some size can find, before it is run.

A condition's outcomes are taken to be independent of the baseline's. Shared
starts and noise make them more alike than that, which only helps.
"""

from collections.abc import Callable
import functools

import numpy as np
from scipy import stats as scipy_stats

from vlatrace_jax import sequential
from vlatrace_jax import stats

POWER = 0.8


@functools.cache
def smallest_drop(
  pairs: int, *, rate: float, comparisons: int, margin: float | None = None
) -> int | None:
  """Returns the smallest drop, in points, that is found `POWER` of the time.

  Args:
    pairs: All that a condition may run.
    rate: The baseline's.
    comparisons: How many are corrected together. The others have no effect.
    margin: That of a sweep that stops early. Only its last look is counted,
      and a drop under the margin may be called negligible instead.

  Returns:
    None if not even the loss of every success would be found.
  """
  changed = np.arange(pairs + 1)
  least_lost = _least_lost(
    changed,
    _mcnemar if margin is None else sequential.p_value,
    level=stats.ALPHA / comparisons,
  )
  for points in range(max(1, round(100 * (margin or 0))), int(100 * rate) + 1):
    lost, gained = _shares(rate, max(0, rate - points / 100))
    chances = scipy_stats.binom.pmf(changed, pairs, lost + gained)
    found = scipy_stats.binom.sf(
      least_lost - 1, changed, lost / (lost + gained)
    )
    if chances @ found >= POWER:
      return points
  return None


@functools.cache
def typical_rounds(
  rule: sequential.Rule, *, tasks: int, trials: int, rate: float, drop: float
) -> int:
  """Returns the round at which counts equal to their means would stop."""
  lost, gained = _shares(rate, rate - drop)
  for rounds in range(1, trials):
    pairs = rounds * tasks
    if rule.stops(lost * pairs, gained * pairs, pairs):
      return rounds
  return trials


def _shares(baseline_rate: float, rate: float) -> tuple[float, float]:
  """Returns the shares of pairs that are lost and gained."""
  return baseline_rate * (1 - rate), (1 - baseline_rate) * rate


def _mcnemar(lost: np.ndarray, gained: np.ndarray) -> np.ndarray:
  return 2 * scipy_stats.binom.cdf(gained, lost + gained, 0.5)


def _least_lost(
  changed: np.ndarray,
  p_value: Callable[[np.ndarray, np.ndarray], np.ndarray],
  level: float,
) -> np.ndarray:
  """Bisects for how many of each count of changed pairs must be losses."""
  too_few, enough = changed // 2, changed + 1
  while (enough - too_few > 1).any():
    lost = (too_few + enough) // 2
    is_enough = p_value(lost, changed - lost) < level
    enough = np.where(is_enough, lost, enough)
    too_few = np.where(is_enough, too_few, lost)
  return enough
