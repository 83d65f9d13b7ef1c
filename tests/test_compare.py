"""`vlatrace compare` and `vlatrace eval`."""

import pathlib
import shutil

import numpy as np
import pandas
import pytest
from scipy import stats as scipy_stats

from tests import planted
from vlatrace_jax import differences
from vlatrace_jax.experiments import cli
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.report import page

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def without_figures(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])


def saved(name, successes, **options):
  ending = planted.by_counts(successes)
  folder = pathlib.Path(name).absolute()
  planted.save(planted.record(folder, list(successes), ending, **options))
  return name


def compare(*runs):
  assert cli.main(["compare", *runs]) == 0
  return [
    pandas.read_csv(f"runs/compare/{name}.csv").set_index("condition")
    for name in ("comparison", "cost_comparison")
  ]


def test_shared_starts_get_mcnemars_exact_test(capsys):
  first = saved("first", {"baseline": 24, "prefill": 24})
  second = saved("second", {"baseline": 32, "prefill": 8})
  rates, costs = compare(first, second)
  row = rates.loc["baseline"]
  assert (row["first"], row.second, row.pairs) == ("first", "second", 40)
  assert (row.difference, row.p) == pytest.approx((0.2, 2 * 0.5**8))
  assert 0 < row.ci_low < 0.2 < row.ci_high
  assert costs.loc["prefill", "difference"] == pytest.approx(0.6)
  said = capsys.readouterr().out
  assert "second succeeds more often than first: 32 of 40 against 24" in said
  assert "paired on 40 starts" in said
  assert "second loses more than first: 60 points against 0" in said


def test_other_starts_get_fishers_test(capsys):
  first = saved("first", {"baseline": 24})
  second = saved("second", {"baseline": 64}, trials=20, starts="b")
  row = compare(first, second)[0].loc["baseline"]
  assert (row.pairs, row.test) == (0, "unpaired")
  assert row.difference == pytest.approx(0.2)
  assert row.p == pytest.approx(
    scipy_stats.fisher_exact([[24, 16], [64, 16]])[1]
  )
  assert "unpaired" in capsys.readouterr().out


def test_newcombes_interval():
  # Newcombe (1998), Table II, method 10: 56/70 less 48/80.
  _, low, high, _ = differences.of_rates(48, 80, 56, 70)
  assert (low, high) == pytest.approx((0.0524, 0.3339), abs=5e-5)


@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize("starts", [5, 40])
def test_equal_costs_are_seldom_told_apart(is_paired, starts):
  rng = np.random.default_rng(0)
  # Both drops are 30 points, from a perfect baseline and from a noisy one.
  results = [
    differences.of_drops(
      rng.choice([1, 0], starts, p=[0.3, 0.7]),
      rng.choice([1, 0, -1], starts, p=[0.45, 0.4, 0.15]),
      is_paired=is_paired,
    )
    for _ in range(400)
  ]
  # At a level of 5%, more than 32 of 400 has a probability of 0.004.
  assert sum(result.p < 0.05 for result in results) <= 32
  assert sum(not result.low <= 0 <= result.high for result in results) <= 32


def test_what_cannot_be_compared_is_refused(capsys):
  first = saved("first", {"baseline": 24})
  elsewhere = saved("elsewhere", {"baseline": 24}, suites=("garage",))
  shorter = saved("shorter", {"baseline": 24}, tasks=3)
  for runs, message in [
    ([first], "two or more"),
    ([first, first], "each folder once"),
    ([first, elsewhere], "no condition in the same suite"),
    ([first, shorter], "it has other tasks"),
    ([first, str(FIXTURES / "screen_v1")], "holds no episodes"),
    (
      [first, saved("other", {"baseline": 1}), "--output_dir=first"],
      "overwritten",
    ),
  ]:
    assert cli.main(["compare", *runs]) == 2
    assert message in capsys.readouterr().err
  assert not pathlib.Path("runs/compare").exists()


def test_a_second_report_leaves_nothing_of_the_first():
  masked = saved("masked", {"baseline": 24, "target_black": 3})
  plain, other = (
    saved("plain", {"baseline": 9}),
    saved("other", {"baseline": 1}),
  )
  assert cli.main(["report", masked, plain, "--output_dir=both"]) == 0
  assert pathlib.Path("both/tables/run1_masks.tex").exists()
  assert "paired on 40 starts" in pathlib.Path("both/report.html").read_text()
  pathlib.Path("both/tables/run1_my_notes.txt").write_text("mine")
  for folder in ("both", "fresh"):
    assert cli.main(["report", plain, other, f"--output_dir={folder}"]) == 0
  kept, fresh = (
    {file.relative_to(folder) for file in pathlib.Path(folder).rglob("*.*")}
    for folder in ("both", "fresh")
  )
  assert kept - fresh == {pathlib.Path("tables/run1_my_notes.txt")}


@pytest.mark.slow
def test_eval_plots_a_training_run_and_keeps_deleted_steps(capsys):
  for step, stage in [(100, "c1"), (200, "c2")]:
    shutil.copytree(tiny_folder.find(f"pi05-tiny/{stage}"), f"training/{step}")
  line = "eval --checkpoint=training --suite=tabletop_goal --tasks=0 --trials=2"
  assert cli.main(line.split()) == 0
  steps = pandas.read_csv("runs/eval/steps.csv")
  assert list(steps["step"]) == [100, 200]
  for row in steps.itertuples():
    episodes = pandas.read_csv(f"runs/eval/step_{row.step}/episodes.csv")
    assert (episodes["outcome"] == "success").sum() == row.successes
  assert "paired on 2 starts" in capsys.readouterr().out
  shutil.rmtree("training/100")
  assert cli.main(line.split()) == 0
  assert pandas.read_csv("runs/eval/steps.csv").equals(steps)
  shutil.move("training", "another")
  assert cli.main(line.replace("training", "another").split()) == 2
  assert "holds the steps of" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_gives_rates_by_task_and_kinds_of_failure(capsys):
  line = "eval --suite=tabletop_goal --tasks=0,1 --trials=2 --max_steps=2"
  assert cli.main(line.split()) == 0
  said = capsys.readouterr().out
  assert (
    "put the blue cube on the mat" in said and "touched nothing (2)" in said
  )
  (row,) = pandas.read_csv("runs/eval/failures.csv").itertuples()
  assert (row.failure, row.episodes, row.share) == ("touched_nothing", 4, 1)
