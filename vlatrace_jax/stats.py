"""Uncertainty of success rates."""

from scipy import stats

from vlatrace_jax import errors


def wilson(successes: int, episodes: int) -> tuple[float, float]:
  """Returns the 95% Wilson (1927) score interval of a rate, within [0, 1]."""
  errors.check_count("episodes", episodes)
  errors.check_count("successes", successes, least=0, most=episodes)
  interval = stats.binomtest(successes, episodes).proportion_ci(method="wilson")
  return float(interval.low), float(interval.high)
