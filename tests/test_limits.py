"""Sizes beyond a limit are refused at once, and batches fit the work."""

import pathlib
import subprocess
import sys

import numpy as np
import pandas
import pytest

from tests import test_sweep
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax.cka import features
from vlatrace_jax.experiments import cli
from vlatrace_jax.probes.representations import analysis
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import comparing
from vlatrace_jax.storage import store
from vlatrace_jax.system import limits

PAGE = pathlib.Path(__file__).parents[1] / "docs/limits.md"


def test_the_manual_gives_every_limit():
  page = PAGE.read_text()
  for name, most in limits.MOST.items():
    assert f"| `--{name}` | {most:,}" in page
  for most in (limits.MOST_EPISODES_IN_A_SWEEP, limits.MOST_NUMBERS):
    assert f"| {most:,} |" in page


@pytest.mark.parametrize(
  ("line", "message"),
  [
    ("knockout --trials=1000000000", "from 1 to 1000000."),
    ("knockout --trials=200000", "has 24,000,000 episodes"),
    ("knockout --max_steps=1000001", "from 1 to 1000000."),
    ("knockout --batch_size=10000000", "from 1 to 65536."),
    ("knockout --policy_batch_size=10000000", "from 1 to 16384."),
    ("knockout --tasks=0-999999999999", "more than 100,000 numbers"),
    ("localize --layers=0-99999,0", "more than 100,000 numbers"),
    ("screen --policy_batch_size=16385", "from 1 to 16384."),
    ("cka --sample_count=100001", "from 4 to 100000."),
    ("cka --batch_size=65537", "from 1 to 65536."),
    ("trace --sample_count=100001", "from 4 to 100000."),
    ("serve --port=0 --policy_batch_size=16385", "from 1 to 16384."),
    ("serve --port=0 --max_message_mb=4097", "from 1 to 4096."),
    ("agreement --max_steps=1000001", "from 1 to 1000000."),
    ("train --episodes=1000001", "from 16 to 1000000."),
    ("train --batch_size=65537", "from 1 to 65536."),
  ],
)
def test_a_size_beyond_its_limit_is_refused(
  capsys, tmp_path, monkeypatch, line, message
):
  monkeypatch.chdir(tmp_path)
  assert cli.main(line.split()) == 2
  assert message in capsys.readouterr().err
  assert not list(tmp_path.iterdir())


def test_a_chunk_beyond_the_limit_is_refused(checkpoint):
  with pytest.raises(errors.UserError, match="from 1 to 1000"):
    toy.load_policy(checkpoint, action_horizon=1001)


def test_batches_shrink_to_the_work_and_change_no_episode(policy, tmp_path):
  def run(trials):
    results = test_sweep.run(
      policy,
      tmp_path / str(trials),
      conditions=["baseline"],
      tasks=[0],
      trials=trials,
      batch_size=limits.MOST["batch_size"],
      policy_batch_size=limits.MOST["policy_batch_size"],
    )
    (about,) = store.read(results.folder).manifest.runs
    return results.episodes, (about["batch_size"], about["policy_batch_size"])

  (alone, small), (among_others, large) = run(trials=1), run(trials=4)
  assert (small, large) == ((1, 2), (4, 4))
  assert alone.equals(among_others[:1])


def test_a_list_with_too_many_samples_is_refused(tmp_path):
  sets = {"all": range(limits.MOST["sample_count"] + 1)}
  with pytest.raises(errors.UserError, match="all has 100,001 samples"):
    analysis.run(
      tmp_path / "cka", [], sets, anchor="", seed=0, batch_size=None, flags={}
    )
  assert not list(tmp_path.iterdir())


def test_a_study_gives_the_same_rows_from_features(monkeypatch):
  x, noise = np.random.RandomState(0).randn(2, 2, 30, 5).astype(np.float32)
  x[1] = 3  # A constant layer has no CKA.
  views = {"vision": x, "text": x + noise}
  bank = banks.Bank(list(map(str, range(30))), [0, 1], views, {})
  comparer = comparing.Comparer([str(row % 6) for row in range(30)], seed=0)

  def rows(first, second):
    pair = first["vision"], second["text"]
    found = [*comparer.by_layer(*pair), *comparer.all_pairs(*pair)]
    return pandas.DataFrame(found).to_numpy(float)

  as_grams = comparing.View.all_of(bank)
  monkeypatch.setattr(features, "_FEW_SAMPLES", 0)
  as_features = comparing.View.all_of(bank)
  assert as_features["vision"].held.shape == x.shape
  assert as_features["vision"].constant_layers == [1]
  expected = rows(as_grams, as_grams)
  for second in (as_features, as_grams):
    np.testing.assert_allclose(rows(as_features, second), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
  ("line", "slow_import"),
  [
    ("cka --sample_count=100001", "jax"),
    ("knockout --trials=200000", "mujoco.mjx"),
  ],
)
def test_a_refusal_does_not_wait_for_slow_imports(tmp_path, line, slow_import):
  program = (
    "import sys\n"
    "from vlatrace_jax.experiments import cli\n"
    f"assert cli.main({line.split()}) == 2\n"
    f"assert {slow_import!r} not in sys.modules\n"
  )
  subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
