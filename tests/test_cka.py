"""CKA's kernels. This file also runs on openpi's JAX, so it imports little."""

import doctest
import functools
import math
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlatrace_jax import cka
from vlatrace_jax import errors
from vlatrace_jax.cka import features
from vlatrace_jax.cka import grams
from vlatrace_jax.cka import resampling
from vlatrace_jax.cka import strips

both_estimators = pytest.mark.parametrize("debiased", [False, True])
both_forms = pytest.mark.parametrize(
  "shape", [(40, 300), (2000, 12)], ids=["gram", "feature"]
)


def hsic(k, m, debiased):
  """Gretton's and Song's estimators, as they are printed."""
  n = len(k)
  if not debiased:
    return np.sum((k - k.mean(axis=0)).T * (m - m.mean(axis=0)))
  k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
  return (
    np.sum(k * m)
    + k.sum() * m.sum() / ((n - 1) * (n - 2))
    - 2 / (n - 2) * k.sum(axis=0) @ m.sum(axis=0)
  ) / (n * (n - 3))


def linear_gram(x):
  x = np.asarray(x, np.float64)
  return (x - x.mean(axis=0)) @ (x - x.mean(axis=0)).T


def rbf_gram(x):
  squared = ((x[:, None] - x) ** 2).sum(axis=-1)
  return np.exp(-squared / (2 * np.median(squared)))


def exact(x, y, debiased, gram=linear_gram):
  k, m = gram(x), gram(y)
  return hsic(k, m, debiased) / np.sqrt(
    hsic(k, k, debiased) * hsic(m, m, debiased)
  )


def related(*shape, seed=0):
  x, noise = np.random.RandomState(seed).randn(2, *shape)
  return x, (x + noise)[..., :-2]


def test_kornbliths_published_figures():
  rng = np.random.RandomState(1337)
  x = rng.randn(100, 10)
  y = rng.randn(100, 10) + x
  assert cka.linear_cka(x, y) == pytest.approx(0.55761, abs=1e-5)
  assert cka.linear_cka(x, y, debiased=True) == pytest.approx(0.51346, abs=1e-5)


def with_outlier_channel(x):
  return np.concatenate([1e3 * x[:, :1] + 1e6, x[:, 1:]], axis=1).astype(
    np.float32
  )


AWKWARD = {
  "plain": lambda x: x,
  "huge": lambda x: x * 1e12,
  "tiny": lambda x: x * 1e-12,
  "float16": lambda x: (x * 1e4).astype(np.float16),
  "bfloat16": lambda x: x.astype(jnp.bfloat16),
  "bytes": lambda x: (x * 20 + 128).astype(np.uint8),
  "outlier": with_outlier_channel,
}


@both_estimators
@both_forms
@pytest.mark.parametrize("change", AWKWARD)
def test_awkward_features_agree_with_float64(change, shape, debiased):
  x, y = map(AWKWARD[change], related(*shape))
  ours = cka.linear_cka(x, y, debiased=debiased)
  assert ours == pytest.approx(exact(x, y, debiased), abs=1e-4)


@both_estimators
@pytest.mark.parametrize("change", AWKWARD)
def test_rbf_agrees_with_float64(change, debiased):
  x, y = map(AWKWARD[change], related(50, 9))
  expected = exact(x.astype(float), y.astype(float), debiased, rbf_gram)
  assert cka.rbf_cka(x, y, debiased=debiased) == pytest.approx(
    expected, abs=1e-4
  )


@both_estimators
@pytest.mark.parametrize("kernel", [cka.linear_cka, cka.rbf_cka])
@pytest.mark.parametrize("shape", [(4, 6), (60, 6)], ids=str)
def test_symmetry_rotation_scale_and_range(kernel, shape, debiased):
  measure = functools.partial(kernel, debiased=debiased)
  for seed in range(20):
    rng = np.random.RandomState(seed)
    x, y = rng.randn(2, *shape)
    rotation = np.linalg.qr(rng.randn(6, 6))[0]
    moved = (x @ rotation + rng.randn(6)) * 10 ** rng.uniform(-9, 9)
    value = float(measure(x, y))
    assert -debiased <= value <= 1
    assert measure(y, moved) == pytest.approx(value, abs=1e-4)
    assert 1 - 1e-5 < measure(x, moved) <= 1


@both_estimators
@both_forms
@pytest.mark.parametrize("value", [0, 0.1, np.nan])
def test_constant_or_missing_features_give_nan(value, shape, debiased):
  x, y = related(*shape)
  x[:] = value
  assert np.isnan(cka.linear_cka(x, y, debiased=debiased))
  assert np.isnan(cka.rbf_cka(x[:40], y[:40], debiased=debiased))
  assert np.isnan(cka.Accumulator.empty().add(x[:40], y[:40]).result())


@both_forms
def test_one_odd_sample_among_equals_is_not_debiased_into_a_number(shape):
  x, y = related(*shape)
  x[1:] = x[1]
  assert np.isnan(cka.linear_cka(x, y, debiased=True))
  assert np.isnan(cka.Accumulator.empty().add(x[:40], y[:40]).result())


@both_estimators
@pytest.mark.parametrize("kernel", [cka.linear_cka, cka.rbf_cka])
@pytest.mark.parametrize("shape", [(9, 30), (41, 5)], ids=str)
def test_gradients_are_the_slopes(kernel, shape, debiased):
  x, y = related(*shape)
  step = 1e-6 * np.random.RandomState(1).randn(*shape)
  gram = linear_gram if kernel is cka.linear_cka else rbf_gram
  rise = exact(x + step, y, debiased, gram) - exact(x - step, y, debiased, gram)
  slope = jax.grad(functools.partial(kernel, debiased=debiased))(x, y)
  assert np.sum(slope * 2 * step) == pytest.approx(rise, rel=2e-3)


@both_estimators
def test_stacks_agree_with_single_calls(debiased):
  x, y = related(2, 3, 20, 30)
  x[:, 1] *= 1e12

  def single(a, b):
    return exact(a, b, debiased)

  def check(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-5)

  table = np.array([[[single(a, b) for b in y[0]] for a in run] for run in x])
  check(cka.pairwise(x, y[0], debiased=debiased), table)
  check(
    cka.layerwise(x, y[0], debiased=debiased), table.diagonal(axis1=1, axis2=2)
  )
  measure = functools.partial(cka.linear_cka, debiased=debiased)
  check(jax.vmap(measure)(x[0], y[0]), table[0].diagonal())
  between = np.mean(list(map(single, *x)))
  check(cka.drift(x[None], debiased=debiased), [[[1, between], [between, 1]]])


def test_the_accumulator_is_nguyens_estimator_whatever_the_scale():
  x, y = related(5, 2, 16, 30)
  x *= 1e12 * np.array([1, 3, 0, 9, 2])[:, None, None, None]
  y *= 1e-12
  state, _ = jax.lax.scan(
    lambda state, batch: (state.add(*batch), None),
    cka.Accumulator.empty((2,)),
    (x, y),
  )

  def total(a, b):
    return sum(
      hsic(linear_gram(i), linear_gram(j), True)
      for i, j in zip(a[:, 1], b[:, 1], strict=True)
    )

  expected = total(x, y) / np.sqrt(total(x, x) * total(y, y))
  assert state.result()[1] == pytest.approx(expected, abs=1e-5)
  assert sum(leaf.size for leaf in state) == 16


def test_the_accumulator_keeps_its_digits_over_many_batches():
  x, y = related(8, 5)
  state = jax.lax.fori_loop(
    0, 100_000, lambda _, s: s.add(x, y), cka.Accumulator.empty()
  )
  assert state.result() == pytest.approx(exact(x, y, True), abs=1e-6)


def by_task(trials, seed):
  """Ten shuffled tasks of six samples, with half the variance between them."""
  rng, tasks = (
    np.random.RandomState(seed),
    np.random.RandomState(0).permutation(60) % 10,
  )
  return rng.randn(trials, 10, 50)[:, tasks] + rng.randn(trials, 60, 50), tasks


@both_estimators
def test_features_that_share_only_their_task_stay_at_the_floor(debiased):
  (x, tasks), (y, _) = by_task(100, 1), by_task(100, 2)

  def above_chance(x, y, groups):
    floor = cka.permutation_floor(
      jax.random.key(0), x, y, groups=groups, debiased=debiased, draws=100
    )
    return np.mean(
      cka.layerwise(x, y, debiased=debiased) > np.quantile(floor, 0.95, axis=0)
    )

  names = [f"task {task}" for task in tasks]
  assert above_chance(x, y, names) <= 0.12
  assert above_chance(x, y, None) == 1
  assert above_chance(x, x + y, names) == 1


def test_the_random_floor_of_wide_features():
  wide = np.empty((50, 1024))
  floor = functools.partial(
    cka.random_floor, jax.random.key(0), wide, wide, draws=5
  )
  np.testing.assert_allclose(floor(), 1024 / (1024 + 50), atol=0.01)
  assert 0 < np.abs(floor(debiased=True)).max() < 0.1


def test_intervals_cover_and_are_not_idly_wide():
  def check(x, y, groups, truth):
    low, high = jax.jit(
      functools.partial(cka.interval, groups=groups, debiased=True)
    )(x, y)
    values = cka.layerwise(x, y, debiased=True)
    truth = values.mean() if truth is None else truth
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92
    assert np.mean(high - low) < 7 * values.std()

  check(*np.random.RandomState(0).randn(2, 200, 40, 50), None, 0)
  (x, tasks), (y, _) = by_task(200, 1), by_task(200, 2)
  check(x, x + y, tasks, None)


@both_estimators
@pytest.mark.parametrize(
  "sizes", [range(3, 13), [30, 8, 8, 5, 4, 2, 1, 1], [2] * 3 + [1] * 40]
)
def test_unequal_groups_keep_the_floor_honest(sizes, debiased):
  tasks = np.repeat(np.arange(len(sizes)), sizes)
  rng = np.random.RandomState(0)
  x, y = rng.randn(2, 150, len(sizes), 50)[:, :, tasks]
  x, y = (it + rng.randn(*it.shape) for it in (x, y))

  def above_chance(x, y):
    floor = cka.permutation_floor(
      jax.random.key(0), x, y, groups=tasks, debiased=debiased, draws=60
    )
    value = cka.layerwise(x, y, debiased=debiased)
    return np.mean(value > np.quantile(floor, 0.95, axis=0))

  assert above_chance(x, y) <= 0.12
  assert above_chance(x, x + y) >= 0.9


@both_estimators
def test_the_jackknife_leaves_out_whole_groups_of_any_size(debiased):
  x, y = related(30, 12)
  x[0] *= 30  # Most of the norm leaves with this sample's group.
  groups = np.random.RandomState(0).randint(0, 7, 30)
  others = [exact(x[groups != g], y[groups != g], debiased) for g in range(7)]
  reach = 2.4469 * np.sqrt(6 * np.var(others))  # Student's t, 6 degrees.
  ends = exact(x, y, debiased) + np.array([-reach, reach])
  np.testing.assert_allclose(
    cka.interval(x, y, groups=groups, debiased=debiased),
    np.clip(ends, -debiased, 1),
    atol=2e-3,
  )


ROWS = np.eye(12)


@pytest.mark.parametrize(
  ("call", "message"),
  [
    (lambda: cka.linear_cka(ROWS, ROWS[:5]), "12 samples and y has 5"),
    (lambda: cka.linear_cka(ROWS[:2], ROWS[:2]), "needs 3 or more"),
    (lambda: cka.rbf_cka(ROWS[:3], ROWS[:3], debiased=True), "needs 4 or more"),
    (lambda: cka.linear_cka(ROWS[None], ROWS), r"x has shape \(1, 12, 12\)"),
    (lambda: cka.linear_cka(ROWS, ROWS[:, :0]), "y has shape"),
    (
      lambda: cka.layerwise(ROWS[None], np.stack([ROWS] * 2)),
      "1 layers and y has 2",
    ),
    (lambda: cka.drift(ROWS[None]), "checkpoints"),
    (lambda: cka.Accumulator.empty().add(ROWS[None], ROWS), r"empty\(\(1,\)\)"),
    (lambda: cka.interval(ROWS, ROWS, groups=[0, 1] * 6), "Too few groups"),
    (lambda: cka.interval(ROWS, ROWS, groups=[0, 1]), "each of the 12"),
  ],
)
def test_bad_shapes_are_named(call, message):
  with pytest.raises(errors.UserError, match=message):
    call()


KEY = jax.random.key(0)
EVERY_FUNCTION = {
  "linear_cka": cka.linear_cka,
  "rbf_cka": cka.rbf_cka,
  "layerwise": lambda x, y: cka.layerwise(x[None], y[None]),
  "pairwise": lambda x, y: cka.pairwise(x[None], y[None]),
  "drift": lambda x, y: cka.drift(np.stack([x, y])[:, None]),
  "Accumulator": lambda x, y: cka.Accumulator.empty().add(x, y).result(),
  "interval": cka.interval,
  "permutation_floor": lambda x, y: cka.permutation_floor(KEY, x, y, draws=2),
  "random_floor": lambda x, y: cka.random_floor(KEY, x, y, draws=2),
}


@both_forms
@pytest.mark.parametrize("name", cka.__all__)
def test_a_second_call_compiles_nothing(name, shape, caplog):
  # JAX keeps every program, and Linux ends a process that maps too many.
  first, second = np.random.default_rng(0).standard_normal((2, 2, *shape))
  EVERY_FUNCTION[name](*first)
  with jax.log_compiles():
    jax.block_until_ready(EVERY_FUNCTION[name](*second))
  assert "Compiling" not in caplog.text


def test_the_kernels_import_nothing_heavy():
  code = "import sys, vlatrace_jax.cka; print(*sys.modules)"
  loaded = subprocess.check_output(
    [sys.executable, "-c", code], text=True
  ).split()
  assert "jax" in loaded
  assert not {"flax", "mujoco", "pandas", "orbax", "matplotlib"} & set(loaded)


def test_the_manuals_examples():
  page = pathlib.Path(__file__).parents[1] / "docs/cka.md"
  outcome = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
  assert outcome.attempted > 10 and not outcome.failed


def test_a_large_gram_matrix_is_put_together_from_its_parts():
  features = np.random.default_rng(0).standard_normal((2, 67, 2000), np.float32)
  np.testing.assert_allclose(
    grams.linear(features), features @ features.swapaxes(1, 2), atol=2e-3
  )


@pytest.mark.parametrize(
  "widen",
  [
    lambda x: x * 3_000_000_001,
    lambda x: x * 2**59,  # Differences exceed int64.
    lambda x: x + 2**62,
    lambda x: (x + 2**30).astype(np.int32),
    lambda x: x + 1e12,
  ],
)
def test_numbers_that_do_not_fit_32_bits(widen):
  rng = np.random.default_rng(0)
  x = rng.integers(-15, 16, (24, 5))
  y = x @ rng.normal(size=(5, 5)) + 9 * rng.normal(size=(24, 5))
  k, m = linear_gram(x), linear_gram(y)
  wanted = hsic(k, m, True) / np.sqrt(hsic(k, k, True) * hsic(m, m, True))
  wide = widen(x)
  found = [
    cka.linear_cka(y, y=wide, debiased=True),
    cka.Accumulator.empty().add(wide, y).result(),
  ]
  np.testing.assert_allclose(found, wanted, atol=1e-5)
  # Floors and intervals start from this matrix.
  units = [grams.of_features(features, True) for features in (wide, x)]
  np.testing.assert_allclose(*units, atol=1e-5)


def stacks_with_awkward_layers():
  """Layer 1 is huge, layer 2 constant, and layer 3 has one odd sample."""
  x, y = related(2, 4, 23, 7)
  x[:, 1] *= 1e12
  x[:, 2], x[:, 3, 1:] = 0.1, x[:, 3, 1:2]
  return x, y[0, :3]


@both_estimators
def test_pairs_from_strips_and_from_features_are_the_same(debiased):
  x, y = stacks_with_awkward_layers()
  expected = np.full((2, 4, 3), np.nan)
  for run, row, column in np.ndindex(expected.shape):
    if row < 2 or (row == 3 and not debiased):
      expected[run, row, column] = exact(x[run, row], y[column], debiased)

  @jax.jit
  def both(x, y):
    units = features.unit(x, debiased), features.unit(y, debiased)
    in_strips = strips.all_pairs(x, y, debiased=debiased, size=5)
    return in_strips, features.all_pairs(*units, debiased)

  for table in both(x, y):
    np.testing.assert_allclose(table, expected, atol=1e-5)


def test_resampling_features_equals_resampling_gram_matrices():
  debiased = True  # It has every term. A study's test has both estimators.
  x, y = related(2, 60, 7)
  # Groups of one, and some with more samples than there are features.
  groups = np.repeat(np.arange(7), [1, 1, 5, 7, 8, 8, 30])
  groups = np.random.RandomState(0).permutation(groups)

  @functools.partial(jax.jit, static_argnums=0)
  def resample(form, x, y):
    first, second, key = form.of(x), form.of(y), jax.random.key(0)
    return resampling.left_out(first, second, groups, form=form), (
      resampling.permuted(key, first, second, groups, form=form, draws=5)
    )

  others, draws = resample(resampling.Form(True, debiased), x, y)
  expected = [
    [
      exact(a[groups != g], b[groups != g], debiased)
      for a, b in zip(x, y, strict=True)
    ]
    for g in range(7)
  ]
  np.testing.assert_allclose(others, expected, atol=1e-5)
  _, expected = resample(resampling.Form(False, debiased), x, y)
  np.testing.assert_allclose(draws, expected, atol=1e-5)


def largest_array(function, shape):
  """Returns the most values in any one array of a traced function."""
  traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, jnp.float32))
  shapes = re.findall(r"f32\[([\d,]+)\]", str(traced))
  return max(math.prod(map(int, sizes.split(","))) for sizes in shapes)


@pytest.mark.parametrize("shape", [(3, 6, 50_000, 48), (3, 8, 5_000, 2_048)])
def test_no_array_is_larger_than_many_samples_features(shape):
  key, groups = jax.random.key(0), np.arange(shape[-2]) // 2
  functions = [cka.drift, cka.pairwise]
  if shape[-1] == 48:
    functions += [
      lambda x: cka.interval(x[0], x[1], groups=groups),
      lambda x: cka.permutation_floor(key, x[0], x[1], groups=groups),
      lambda x: cka.random_floor(key, x, x),
    ]
  for function in functions:
    assert largest_array(function, shape) == math.prod(shape)
