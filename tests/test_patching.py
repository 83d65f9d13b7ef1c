"""`vlatrace patch`: what its map finds, and what it must not find."""

import pathlib
import shutil

import numpy as np
import pandas
import pytest

from tests import toy
import vlatrace_jax as vt
from vlatrace_jax.experiments import cli
from vlatrace_jax.models import base
from vlatrace_jax.models import named_weights
from vlatrace_jax.probes.patching import mapping
from vlatrace_jax.probes.patching import probe as probe_lib
from vlatrace_jax.report import page
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runtime import acting

FIXTURE = pathlib.Path(__file__).parent / "fixtures/patch_v1"
PLANTED = 1
DONOR = "instruction=close_the_drawer"


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])


@pytest.fixture(scope="module")
def planted(checkpoint):
  """Its actions read the prefix through one layer only."""
  policy = toy.load_policy(checkpoint)
  weights = named_weights.of(policy.weights)
  out = weights["expert/out"]
  weights["expert/out"] = (0 * out).at[PLANTED].set(out[PLANTED])
  network = named_weights.fill(policy.weights, weights)
  policy._weights = base.Weights(lambda: (network, "planted"))
  return policy


def run(policy, folder, suite=None, **options):
  study = study_lib.Study(output_dir=folder, tasks=[0], trials=6)
  probe = probe_lib.Patching(**{"compared": ["baseline", DONOR], **options})
  probe.run(
    opening.OpenedStudy(study, policy, [suite or toy.Suite()]), [], None
  )
  return probe.folder_report(folder)


@pytest.fixture(scope="module")
def mapped(planted, tmp_path_factory):
  folder = tmp_path_factory.mktemp("patch")
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(page, "_save_figure", lambda *_: [])
    report = run(
      planted, folder, sites=["action.head_out"], each_head=True, confirm=1
    )
  return folder, report


def test_it_finds_the_planted_layer_and_no_other(mapped):
  folder, report = mapped
  table = pandas.read_csv(folder / "patching.csv", dtype={"head": str})
  assert len(table) == 3 * 5
  assert set(table["layer"][table["decided"]]) == {PLANTED}
  whole = table[table["head"] == "all"]["share"]
  np.testing.assert_allclose(whole, [0, 1, 0], atol=1e-3)
  assert report.findings[0].endswith("at layer 1 (100%).")


def test_the_confirmed_patch_ends_each_episode_as_the_donor_does(mapped):
  folder, report = mapped
  episodes = vt.sweep.read(folder / "rollouts").episodes
  hands = episodes.pivot(index="trial", columns="condition", values="hand_x")
  patched = hands[f"patch=action.head_out:from={DONOR}@1w1"]
  np.testing.assert_allclose(patched, hands[DONOR], atol=1e-4)
  assert np.abs(patched - hands["baseline"]).max() > 1e-3
  assert len(report.tables["confirmation"].rows) == 4


def test_a_rerun_patches_nothing_again(mapped, planted, tmp_path, monkeypatch):
  folder, suite = shutil.copytree(mapped[0], tmp_path / "again"), toy.Suite()
  labels, actions = set(), acting.Actor.normalized_actions

  def spy(self, queries):
    labels.add(queries[0].condition.label)
    return actions(self, queries)

  monkeypatch.setattr(acting.Actor, "normalized_actions", spy)
  run(planted, folder, suite, sites=["action.head_out"], each_head=True)
  assert labels == {"baseline", DONOR} and not suite.resets
  with pytest.raises(vt.errors.UserError, match="made otherwise"):
    run(planted, folder, compared=["baseline", "gen_no_text"])


def test_conditions_with_the_same_actions_get_no_map(planted, tmp_path):
  report = run(planted, tmp_path, compared=["baseline", "gen_no_image@2"])
  assert "give the same actions" in report.findings[0]
  assert not (tmp_path / "patching.csv").exists()


def test_shares_are_pooled_and_their_intervals_are_over_episodes():
  squares = np.array([1.0, 1, 1, 1, 4, 4])
  products = np.stack([squares / 2, [1, 1, 0, 0, 0, 0], squares / 1e4], axis=1)
  found = mapping.shares(products, squares, np.repeat(range(3), 2))
  np.testing.assert_allclose(found["share"], [0.5, 1 / 6, 1e-4])
  # One episode's effect may be chance, and the last is too small to count.
  assert found["decided"].tolist() == [True, False, False]


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--conditions=baseline", "must name two"),
    ("--conditions=gen_no_image,action:image", "do the same"),
    ("--conditions=baseline,guidance=2", "cannot be mapped by patching"),
    ("--sites=action.heads_out", "Did you mean 'action.head_out'"),
    ("--roles=proprio", "has no proprio tokens"),
  ],
)
def test_bad_flags(tmp_path, capsys, flag, message):
  assert cli.main(["patch", flag, f"--output_dir={tmp_path}/out"]) == 2
  assert message in capsys.readouterr().err
  assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_mask_can_be_the_donor(tmp_path):
  flags = ["--conditions=baseline,target_black", "--sites=prefix.resid_pre"]
  flags += ["--trials=1", "--max_steps=4", "--confirm=0"]
  assert cli.main(["patch", *flags, f"--output_dir={tmp_path}"]) == 0
  table = pandas.read_csv(tmp_path / "patching.csv")
  first = table[table["layer"] == 0].set_index("role")["share"]
  np.testing.assert_allclose(first[["image", "instruction"]], [1, 0], atol=1e-3)


def test_a_version_1_folder_gets_its_report(tmp_path, capsys):
  folder = shutil.copytree(FIXTURE, tmp_path / "stored")
  assert cli.main(["report", str(folder)]) == 0
  printed = capsys.readouterr().out
  assert "at layer 1 (100%)" in printed and "In rollouts, " in printed
