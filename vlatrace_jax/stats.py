"""Uncertainty of success rates, and of their drops from the baseline."""

from collections.abc import Sequence
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy import stats

from vlatrace_jax import errors

ALPHA = 0.05
# A smaller drop is negligible, in a sweep that sets no margin of its own.
USUAL_MARGIN = 0.1

_Z = float(stats.norm.isf(ALPHA / 2))


@functools.lru_cache(maxsize=65536, typed=True)
def wilson(successes: int, episodes: int) -> tuple[float, float]:
  """Returns the 95% Wilson (1927) score interval of a rate, within [0, 1]."""
  errors.check_count("episodes", episodes)
  errors.check_count("successes", successes, least=0, most=episodes)
  interval = stats.binomtest(successes, episodes).proportion_ci(method="wilson")
  return float(interval.low), float(interval.high)


class Drop(NamedTuple):
  """How much lower a rate is than the baseline's, on the same starts.

  Attributes:
    drop: The difference, from -1 to 1.
    low: The lower end of its 95% interval.
    high: The upper end.
    p: Of the two-sided test against no effect.
  """

  drop: float
  low: float
  high: float
  p: float

  def is_negligible(self, margin: float) -> bool:
    """Returns whether it is surely under a margin, and is no large gain."""
    return self.high < margin and self.drop > -margin


@functools.lru_cache(maxsize=65536)
def paired(lost: int, gained: int, pairs: int) -> Drop:
  """Compares a number of paired episodes that was fixed beforehand.

  Args:
    lost: Pairs in which only the baseline succeeded.
    gained: Pairs in which only the condition did.
    pairs: All pairs.

  Returns:
    The drop, with Tango's (1998) score interval and McNemar's exact test.
  """
  errors.check_count("pairs", pairs)
  errors.check_count("lost", lost, least=0, most=pairs)
  errors.check_count("gained", gained, least=0, most=pairs - lost)
  changed = lost + gained
  p = stats.binomtest(lost, changed).pvalue if changed else 1.0
  low, high = (
    -_upper_limit(gained, lost, pairs),
    _upper_limit(lost, gained, pairs),
  )
  return Drop((lost - gained) / pairs, low, high, float(p))


def holm(p: Sequence[float]) -> np.ndarray:
  """Corrects p-values for how many there are (Holm, 1979)."""
  values, order = np.asarray(p, float), np.argsort(p)
  scaled = values[order] * np.arange(len(values), 0, -1)
  return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)]


def pairs_needed(lost: int, gained: int, pairs: int, tests: int = 1) -> float:
  """Returns how many pairs would find a drop like this one 80% of the time.

  It is Connor's (1987) formula with a correction for continuity, at Holm's
  strictest level. If no difference was observed, no number would do: infinity.

  Args:
    lost: As for `paired`.
    gained: Likewise.
    pairs: Likewise.
    tests: How many comparisons are corrected together.
  """
  drop, changed = abs(lost - gained) / pairs, (lost + gained) / pairs
  if not drop:
    return math.inf
  level, power = stats.norm.isf([ALPHA / 2 / tests, 0.2])
  spread = level * changed**0.5 + power * max(changed - drop**2, 0) ** 0.5
  return float(math.ceil((spread / drop) ** 2 + 2 / drop))


def ratio_interval(
  totals: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """Returns 95% intervals for means pooled over clusters, such as episodes.

  Args:
    totals: Each cluster's sum of its samples, `[clusters, ...]`.
    counts: How many samples each has.

  Returns:
    Student's interval for the ratio of the sums; NaN for under two clusters.
  """
  mean, error, freedom = _ratio(totals, counts)
  half = stats.t.isf(ALPHA / 2, freedom) * error
  return mean - half, mean + half


def ratio_p(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
  """Returns the two-sided p that goes with `ratio_interval`, against zero."""
  mean, error, freedom = _ratio(totals, counts)
  with np.errstate(invalid="ignore", divide="ignore"):
    score = np.where((mean == 0) & (error == 0), 0, np.abs(mean) / error)
  return 2 * stats.t.sf(score, freedom)


def _ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
  """Returns a pooled mean, its standard error and the degrees of freedom."""
  totals, counts = np.asarray(totals, float), np.asarray(counts, float)
  clusters = (counts > 0).sum(axis=0)
  with np.errstate(invalid="ignore", divide="ignore"):
    mean = totals.sum(axis=0) / counts.sum(axis=0)
    squares = ((totals - mean * counts) ** 2).sum(axis=0)
    error = np.sqrt(squares * clusters / (clusters - 1)) / counts.sum(axis=0)
  return mean, error, clusters - 1


def _upper_limit(lost: int, gained: int, pairs: int) -> float:
  """Returns the drop at which Tango's score statistic reaches its 95% bound."""

  def beyond(drop: float) -> float:
    # These give the maximum-likelihood share of gains, were this the true drop.
    slope = (2 * pairs - lost + gained) * drop - lost - gained
    root = max(slope**2 + 8 * pairs * gained * drop * (1 - drop), 0) ** 0.5
    variance = pairs * ((root - slope) / (2 * pairs) + drop * (1 - drop))
    return pairs * drop - lost + gained - _Z * max(variance, 0) ** 0.5

  observed = (lost - gained) / pairs
  return 1.0 if observed == 1 else optimize.brentq(beyond, observed + 1e-12, 1)
