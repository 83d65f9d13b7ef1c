"""`vlatrace agreement`: its pairing, its folder, and the original LIBERO."""

import pathlib
import shutil

import numpy as np
import pandas
import pytest

from tests import libero_files
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments.agreement_study import comparison
from vlatrace_jax.experiments.agreement_study import trajectories

FIXTURE = pathlib.Path(__file__).parent / "fixtures/agreement_v1"
SHORT = ["--tasks=1", "--trials=2", "--max_steps=10"]


def agreement(folder, *flags):
  return cli.main(["agreement", *flags, f"--output_dir={folder}"])


def planted(outcomes, *, chunk=0.0, drift=0.0, replans=3):
  count = len(outcomes)
  hands = np.zeros((count, replans, 3))
  hands[:, :, 0] = drift * np.arange(replans)
  hands[0, 2:] = np.nan  # The first episode ends early.
  return trajectories.Trajectories(
    outcomes=np.array(outcomes),
    steps=np.full(count, 5 * replans),
    first_chunks=np.full((count, 6, 7), chunk),
    hands=hands,
  )


def test_planted_differences_are_measured():
  reference = planted(["success"] * 5 + ["failure"] * 2)
  outcomes = ["success", "failure", "failure", "failure", "error"]
  other = planted(
    [*outcomes, "success", "failure"], chunk=0.25, drift=0.002, replans=5
  )
  pairs = comparison.pair(reference, other)
  assert list(pairs.hand_error_mm) == pytest.approx([2] + [4] * 6)
  row = comparison.summarize(pairs.assign(variant="other")).iloc[0]
  assert (row.pairs, row.errors, row.same_outcome) == (6, 1, 2)
  assert (row.reference_successes, row.successes) == (4, 2)
  assert row.ci_low < row.difference == pytest.approx(-2 / 6)
  assert row.first_chunk_error_max == 0.25


@pytest.mark.slow
@libero_files.needed
def test_bfloat16_moves_the_actions_a_little(tmp_path):
  assert agreement(tmp_path, *SHORT, "--against=bfloat16") == 0
  pairs = pandas.read_csv(tmp_path / "pairs.csv")
  assert list(pairs.steps) == [10, 10]
  assert pairs.first_chunk_error.between(1e-5, 0.1).all()
  assert pairs.hand_error_mm.between(1e-4, 5).all()


@pytest.mark.slow
@pytest.mark.lengthy
@libero_files.needed
def test_the_original_follows_the_same_path(tmp_path):
  assert (
    agreement(tmp_path, "--suite=libero_goal", "--tasks=8", "--trials=2") == 0
  )
  pairs = pandas.read_csv(tmp_path / "pairs.csv")
  assert list(pairs.outcome) == list(pairs.reference_outcome) == ["success"] * 2
  assert pairs.first_chunk_error.max() < 0.05


@libero_files.needed
def test_a_stored_folder_is_not_rolled_out_again(tmp_path, monkeypatch, capsys):
  folder = shutil.copytree(FIXTURE, tmp_path / "run")
  monkeypatch.delattr(trajectories, "roll_out_here")
  monkeypatch.delattr(trajectories, "roll_out_in_original")
  flags = ["--tasks=0", "--trials=3"]
  assert agreement(folder, *flags) == 0
  assert list(pandas.read_csv(folder / "agreement.csv").pairs) == [3]
  assert agreement(folder, *flags, "--seed=1") == 2
  assert "--seed is 1 now and was 0" in capsys.readouterr().err


@libero_files.needed
@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--against=wrap_physics", "Did you mean 'warp_physics'"),
    ("--dtype=bfloat16", "Use --against=bfloat16"),
    ("--suite=tabletop_goal", "Unknown suite"),
    ("--condition=target_black", "not an attention knockout"),
    ("--trials=51", "from 1 to 50"),
  ],
)
def test_bad_input_is_refused_before_anything_is_written(
  tmp_path, capsys, flag, message
):
  assert agreement(tmp_path / "run", "--tasks=0", flag) == 2
  assert message in capsys.readouterr().err
  assert not (tmp_path / "run").exists()
