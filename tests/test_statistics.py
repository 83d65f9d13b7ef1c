"""Paired drops: known values, coverage, false findings and power."""

import pathlib

import numpy as np
import pytest

from vlatrace_jax import stats
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.storage import store


def test_known_values():
  # Fagerland, Lydersen and Laake (2014), the airway example.
  drop = stats.paired(1, 7, 21)
  assert drop == pytest.approx((-0.286, -0.517, -0.026, 0.0703), abs=6e-4)
  assert stats.paired(0, 0, 10)[::3] == (0, 1)
  assert stats.paired(10, 0, 10).high == -stats.paired(0, 10, 10).low == 1
  np.testing.assert_allclose(
    stats.holm([0.04, 0.01, 0.03, 0.5]), [0.09, 0.04, 0.09, 0.5]
  )


@pytest.mark.parametrize(
  ("lose", "gain", "pairs"),
  [(0.27, 0.07, 200), (0.05, 0.05, 200), (0.6, 0.01, 40), (0.1, 0.02, 40)],
)
def test_paired_intervals_cover(lose, gain, pairs):
  draws = np.random.default_rng(0).multinomial(pairs, [lose, gain, 0], 4000)
  found = np.array([stats.paired(*it[:2], pairs) for it in draws.tolist()])
  covered = (found[:, 1] <= lose - gain) & (lose - gain <= found[:, 2])
  assert 0.935 < covered.mean() < 0.975


def test_intervals_over_episodes_cover():
  rng = np.random.default_rng(0)
  counts = rng.integers(3, 25, (30, 4000))
  totals = counts * rng.normal(
    1, 1, counts.shape
  )  # Steps share their episode's.
  low, high = stats.ratio_interval(totals, counts)
  assert 0.925 < ((low < 1) & (high > 1)).mean() < 0.965


def test_the_pairs_said_to_be_needed_are_enough():
  needed = int(stats.pairs_needed(6, 2, 40, tests=18))
  draws = np.random.default_rng(0).multinomial(needed, [0.15, 0.05, 0], 500)
  p = np.array([stats.paired(*it[:2], needed).p for it in draws.tolist()])
  assert 0.75 < (p < 0.05 / 18).mean() < 0.9


def decided(rng, rates):
  """Returns the layers that a sweep of 200 episodes for each would report."""
  labels = ["baseline", *(f"gen_no_image@{it}w1" for it in range(len(rates)))]
  about = {"task_count": 10, "published_rate": None, "caveats": {}}
  asked = {"conditions": labels, "tasks": {"s": list(range(10))}, "trials": 20}
  manifest = store.Manifest(
    suites={"s": about},
    conditions={label: label for label in labels},
    runs=[asked | {"renderer": {}, "versions": {}}],
  )
  entries = [
    store.Entry(
      *(label, "s", *divmod(start, 20), "success" if won else "failure"),
      *(1, 0, 0, 0, "", "", "", 0),
    )
    for label, rate in zip(labels, [0.9, *rates], strict=True)
    for start, won in enumerate(rng.random(200) < rate)
  ]
  record = store.Record(
    pathlib.Path(), manifest, {it.key: it for it in entries}
  )
  return np.flatnonzero(run_lib.Run(record).paired["decided"]).tolist()


def test_false_findings_are_within_chance_of_the_stated_level():
  rng = np.random.default_rng(0)
  false = sum(bool(decided(rng, [0.9] * 18)) for _ in range(30))
  # At a level of 5%, more than 5 of 30 has a probability of 0.003. Without the
  # correction for 18 tests, these draws give 9.
  assert false <= 5
  assert 0 in decided(rng, [0.5] + [0.9] * 17)


@pytest.mark.lengthy
def test_no_effect_is_seldom_reported_and_a_planted_one_mostly():
  rng = np.random.default_rng(0)
  false = np.mean([bool(decided(rng, [0.9] * 18)) for _ in range(150)])
  found = np.mean([0 in decided(rng, [0.7] + [0.9] * 17) for _ in range(50)])
  print(f"\nfalse findings {false:.1%}, planted drop found {found:.0%}")
  assert false <= 0.05 and found >= 0.8
