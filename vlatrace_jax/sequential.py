"""Tests and intervals that stay valid however often one looks at the data.

They bet against a hypothesis, one pair of episodes at a time. If it is true, no
bet gains on average, so by Ville's inequality the wealth ever reaches 1/alpha
with a probability of at most alpha. See Waudby-Smith and Ramdas (2024).

Tasks differ, so look only after whole rounds of one trial of every task. The
guarantees then hold for the mean over tasks.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import optimize
from scipy import special

from vlatrace_jax import errors
from vlatrace_jax import stats

# The wealth is averaged over bets of 0 to 1 times all that one has. Each step
# stands for its middle. Small effects need small bets, so those steps are fine.
_STEPS = np.array([0, 0.02, 0.06, 0.2, 0.4, 0.6, 0.8, 1])
_BETS, _LOG_WEIGHTS = (_STEPS[:-1] + _STEPS[1:]) / 2, np.log(np.diff(_STEPS))
# Each end of an interval gets half of alpha.
_LOG_ENOUGH = math.log(2 / stats.ALPHA)
_TINY = 1e-12


class Rule(NamedTuple):
  """When a condition has been run for long enough.

  Attributes:
    margin: The drop, from 0 to 1, under which it is negligible.
    comparisons: How many conditions share the 5% chance of a false effect.
  """

  margin: float
  comparisons: int

  def stops(self, lost: float, gained: float, pairs: float) -> bool:
    """Returns whether counts as for `paired` settle a condition."""
    if p_value(lost, gained) * self.comparisons < stats.ALPHA:
      return True
    # This is `stats.Drop.is_negligible`, without solving for the interval.
    is_below = _log_wealth(lost, gained, pairs, self.margin) > _LOG_ENOUGH
    return bool(is_below) and (gained - lost) / pairs < self.margin


@functools.lru_cache(maxsize=65536)
def paired(lost: int, gained: int, pairs: int) -> stats.Drop:
  """Compares paired episodes whose number may depend on their outcomes.

  Args:
    lost: Pairs in which only the baseline succeeded.
    gained: Pairs in which only the condition did.
    pairs: All pairs.

  Returns:
    The drop with its 95% confidence sequence, which leaves out 0 exactly when p
    is under 5%.
  """
  errors.check_count("pairs", pairs)
  errors.check_count("lost", lost, least=0, most=pairs)
  errors.check_count("gained", gained, least=0, most=pairs - lost)
  return stats.Drop(
    drop=(lost - gained) / pairs,
    low=-_upper_limit(gained, lost, pairs),
    high=_upper_limit(lost, gained, pairs),
    p=float(p_value(lost, gained)),
  )


def p_value(lost: npt.ArrayLike, gained: npt.ArrayLike) -> np.ndarray:
  """Returns the two-sided p against no effect, for counts of any shape."""
  more, fewer = np.maximum(lost, gained), np.minimum(lost, gained)
  log_wealth = _log_wealth(fewer, more, more + fewer, drop=0)
  return np.minimum(2 * np.exp(-log_wealth), 1)


@functools.lru_cache(maxsize=65536, typed=True)
def rate_interval(successes: int, episodes: int) -> tuple[float, float]:
  """Returns the 95% confidence sequence of a rate (Robbins, 1970)."""
  errors.check_count("episodes", episodes)
  errors.check_count("successes", successes, least=0, most=episodes)
  failures = episodes - successes
  low = 1 - _highest_rate(failures, successes)
  return low, _highest_rate(successes, failures)


def _log_wealth(
  lost: npt.ArrayLike, gained: npt.ArrayLike, pairs: npt.ArrayLike, drop: float
) -> np.ndarray:
  """Returns what betting that the true drop is under `drop` has made of 1."""
  lost, gained, pairs = (
    np.asarray(count)[..., None] for count in (lost, gained, pairs)
  )
  # A lost pair forfeits the stake. The payout is fair if the drop is `drop`.
  kept, payout = 1 - _BETS, _BETS / (1 - drop)
  by_bet = (
    lost * np.log(kept)
    + (pairs - lost - gained) * np.log(kept + payout)
    + gained * np.log(kept + 2 * payout)
  )
  return np.logaddexp.reduce(by_bet + _LOG_WEIGHTS, axis=-1)


def _upper_limit(lost: int, gained: int, pairs: int) -> float:
  """Returns the largest drop that the bets have not ruled out."""

  def beyond(drop: float) -> float:
    return float(_log_wealth(lost, gained, pairs, drop)) - _LOG_ENOUGH

  if beyond(1 - _TINY) <= 0:
    return 1.0
  return optimize.brentq(beyond, (lost - gained) / pairs, 1 - _TINY)


def _highest_rate(successes: int, failures: int) -> float:
  """Returns the rate that fits `ALPHA` times as well as a uniform prior."""
  least = special.betaln(successes + 1, failures + 1) + math.log(stats.ALPHA)

  def beyond(rate: float) -> float:
    return least - special.xlogy(successes, rate) - failures * math.log1p(-rate)

  if not failures:
    return 1.0
  observed = successes / (successes + failures)
  return optimize.brentq(beyond, observed, math.nextafter(1, 0))
