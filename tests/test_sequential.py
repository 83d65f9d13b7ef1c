"""Tests that allow any number of looks: their errors, in seeded simulations."""

import numpy as np
import pytest
from scipy import stats as scipy_stats

from vlatrace_jax import sequential
from vlatrace_jax import stats
from vlatrace_jax.runs import power

MARGIN = 0.1
# Five tasks, from ones that the baseline always solves to a hard one.
UNEVEN = np.array([1.0, 0.98, 0.9, 0.7, 0.4])


def counts_by_round(rng, baseline, rates, rounds):
  """Returns the lost, gained and all pairs so far, `[conditions, rounds]`."""
  before = rng.random((rounds, len(baseline))) < baseline
  after = rng.random((len(rates), *before.shape)) < np.array(rates)[:, None]
  lost, gained = (
    changed.sum(axis=2).cumsum(axis=1)
    for changed in (before & ~after, after & ~before)
  )
  return lost, gained, len(baseline) * np.arange(1, rounds + 1)


def is_ever_negligible(lost, gained, pairs):
  rule = sequential.Rule(MARGIN, comparisons=10**300)  # No effect stops it.
  # The others cannot be negligible, and would only take time.
  looks = np.flatnonzero(lost - gained < MARGIN * pairs)
  return any(rule.stops(lost[at], gained[at], pairs[at]) for at in looks)


def test_known_values():
  # With no gains, the beta mixture of the same test needs 8 and 13 losses.
  assert sequential.p_value(7, 0) > 0.05 > sequential.p_value(8, 0)
  assert sequential.p_value(12, 0) > 0.05 / 18 > sequential.p_value(13, 0)
  assert sequential.paired(0, 0, 10)[::3] == (0, 1)
  assert sequential.paired(9, 0, 9).high == -sequential.paired(0, 9, 9).low == 1
  # Robbins's sequence ends where (n + 1) times the binomial chance is 5%.
  for end in sequential.rate_interval(30, 40):
    assert 41 * scipy_stats.binom.pmf(30, 40, end) == pytest.approx(0.05)
  assert sequential.rate_interval(0, 9) == pytest.approx(
    (0, 1 - 200 ** -(1 / 9))
  )


def test_the_rule_the_interval_and_p_agree():
  rng = np.random.default_rng(0)
  rule, verdicts = sequential.Rule(MARGIN, comparisons=1), set()
  for pairs in rng.integers(1, 300, 150).tolist():
    shares = rng.dirichlet([0.5, 0.5, 6])
    lost, gained, _ = rng.multinomial(pairs, shares).tolist()
    drop = sequential.paired(lost, gained, pairs)
    fixed = stats.paired(lost, gained, pairs)
    assert drop.low <= fixed.low <= fixed.high <= drop.high
    assert (drop.p < 0.05) == (drop.low > 0 or drop.high < 0)
    verdict = (drop.p < 0.05, drop.is_negligible(MARGIN))
    assert rule.stops(lost, gained, pairs) == any(verdict)
    verdicts.add(verdict)
  assert len(verdicts) == 4


def test_a_large_gain_is_not_negligible():
  drop = sequential.paired(0, 9, 10)
  assert drop.high < MARGIN and not drop.is_negligible(MARGIN)
  assert not sequential.Rule(MARGIN, comparisons=18).stops(0, 9, 10)


@pytest.mark.parametrize("baseline", [np.full(5, 0.5), UNEVEN])
def test_sweeps_of_18_null_conditions_seldom_report_an_effect(baseline):
  rng, false, naive = np.random.default_rng(0), [], []
  for _ in range(400):
    lost, gained, _ = counts_by_round(rng, baseline, [baseline] * 18, 100)
    # Holm's method finds something only if this does, wherever each one stops.
    false.append((18 * sequential.p_value(lost, gained) < 0.05).any())
    naive.append((abs(lost - gained) > 3 * np.sqrt(lost + gained)).any())
  print(f"\nfalse effects {np.mean(false):.1%}, naive {np.mean(naive):.1%}")
  assert np.mean(false) <= 0.05 < np.mean(naive)


@pytest.mark.parametrize(
  "rates",
  [UNEVEN - 0.101, UNEVEN - [0.505, 0, 0, 0, 0]],
  ids=["every_task", "one_task"],
)
def test_a_drop_just_beyond_the_margin_is_seldom_negligible(rates):
  rng, wrong = np.random.default_rng(0), []
  for _ in range(500):
    lost, gained, pairs = counts_by_round(rng, UNEVEN, [rates], 100)
    wrong.append(is_ever_negligible(lost[0], gained[0], pairs))
  print(f"\ncalled negligible {np.mean(wrong):.1%}")
  assert 0 < np.mean(wrong) <= 0.05


def test_a_rate_stays_in_its_sequence():
  rng, rounds = np.random.default_rng(0), 30
  successes = (rng.random((300, rounds, 5)) < UNEVEN).sum(2).cumsum(1).tolist()
  covered = [
    all(
      low <= UNEVEN.mean() <= high
      for low, high in map(sequential.rate_interval, run, range(5, 999, 5))
    )
    for run in successes
  ]
  assert np.mean(covered) >= 0.95


@pytest.mark.parametrize("margin", [None, 0.05])
def test_the_smallest_drop_is_the_one_found_four_times_in_five(margin):
  points = power.smallest_drop(100, rate=0.9, comparisons=18, margin=margin)
  rng = np.random.default_rng(0)

  def found(points):
    rates = [[0.9 - points / 100]] * 1500
    draws = [counts_by_round(rng, [0.9], [rate], 100) for rate in rates]
    test = sequential.paired if margin else stats.paired
    ends = [(int(lost[0, -1]), int(gained[0, -1])) for lost, gained, _ in draws]
    return np.mean([18 * test(*end, 100).p < 0.05 for end in ends])

  assert found(points - 2) < 0.8 < found(points) + 0.02
  assert (
    power.smallest_drop(8, rate=0.99, comparisons=18, margin=margin) is None
  )
