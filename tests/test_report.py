"""Intervals, the report, and folders stored by earlier releases."""

import dataclasses
import pathlib
import shutil

import numpy as np
import pandas
import pytest

from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import stats
from vlatrace_jax import sweep
from vlatrace_jax.envs.libero import starts
from vlatrace_jax.probes import reporting
from vlatrace_jax.report import curves
from vlatrace_jax.report import provenance
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import store

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


@pytest.fixture
def folder(tmp_path):
  return shutil.copytree(FIXTURES / "run_v1", tmp_path / "<b>run")


@pytest.mark.parametrize(
  ("successes", "episodes", "interval"),
  # Newcombe (1998), Table II, the score method.
  [
    (81, 263, (0.2553, 0.3662)),
    (0, 20, (0, 0.1611)),
    (1, 29, (0.0061, 0.1718)),
  ],
)
def test_wilson_intervals(successes, episodes, interval):
  assert stats.wilson(successes, episodes) == pytest.approx(interval, abs=5e-5)


def test_a_version_1_folder_opens_whole(folder):
  results = sweep.read(folder)
  for table, name in [
    (results.summary, store.SUMMARY),
    (results.episodes, store.EPISODES),
  ]:
    stored = pandas.read_csv(folder / name, keep_default_na=False)
    pandas.testing.assert_frame_equal(table[stored.columns], stored)


def test_a_version_1_folder_can_be_extended(folder, policy, monkeypatch):
  # Random weights and a fitted tokenizer vary with their libraries' versions.
  stored = store.read(folder).manifest
  monkeypatch.setattr(type(policy), "digest", stored.checkpoint_digest)
  monkeypatch.setitem(
    policy.description.settings, "tokenizer", stored.settings["tokenizer"]
  )
  before, suite = sweep.read(folder).episodes, toy.Suite()
  after = sweep.run(
    policy,
    suite,
    conditions=["gen_no_image@1w1"],
    tasks=[0],
    trials=4,
    output_dir=folder,
  ).episodes
  assert suite.resets == [(0, 3)]
  assert len(before.merge(after)) == len(before) == len(after) - 1


def test_version_1_starts_open_whole(tmp_path):
  file = starts.path(tmp_path, "libero_goal", 0, 7)
  file.parent.mkdir(parents=True)
  shutil.copy(FIXTURES / "starts_v1.npz", file)
  suite = envs.load("libero_goal", 0, starts_dir=tmp_path)
  cabinets = [
    suite.start(7, trial).fixture_pos[0, :2] for trial in range(suite.trials(7))
  ]
  expected = [(0.0396, -0.2340), (0.0226, -0.2437), (0.0259, -0.2476)]
  np.testing.assert_allclose(cabinets, expected, atol=6e-5)


def test_curves_plot_each_rate_at_its_layer_and_leave_gaps_open(folder):
  summary = sweep.read(folder).summary
  summary["rate"] = summary["ci_low"] = summary["ci_high"] = np.arange(5) / 10
  (axes,) = curves.draw(
    summary[summary["condition"] != "gen_no_image@1w1"], "toy", {}
  ).axes
  levels = {line.get_label(): line.get_ydata()[0] for line in axes.lines}
  assert (levels["baseline"], levels["all layers"]) == (0, 10)
  np.testing.assert_allclose(
    axes.containers[0][0].get_xydata(), [(0, 20), (1, np.nan), (2, 40)]
  )


def test_the_report_has_rates_and_curves_and_keeps_text_as_text(folder):
  record = store.read(folder)
  record.manifest.runs[0]["origins"]["checkpoint"] = "<script>{{ 7 * 7 }}"
  results = reporting.publish(record)
  page = (folder / store.REPORT).read_text()
  assert "&lt;script&gt;{{ 7 * 7 }}" in page
  assert "<script>" not in page and "<b>" not in page
  assert "data:image/png" in page and (folder / "layers_toy.svg").exists()
  assert all(tables.cell(row) in page for row in results.summary.itertuples())


def test_a_released_checkpoint_far_below_its_published_rate_is_noted(
  checkpoint, tmp_path, folder
):
  released = tmp_path / "openpi-assets/checkpoints/pi05_libero"
  rates = toy.load_policy(
    shutil.copytree(checkpoint, released)
  ).description.published_rates
  record = store.read(folder)
  record.manifest.suites["toy"]["published_rate"] = rates["libero_spatial"]
  for outcome in ("success", "failure"):
    for key, entry in record.entries.items():
      record.entries[key] = dataclasses.replace(entry, outcome=outcome)
    noted = "far below the 98.8%" in str(tables.results(record).notes)
    assert noted == (outcome == "failure")


@pytest.mark.parametrize(
  ("address", "name"),
  [
    ("pi05-tiny/c1", "pi05-tiny/c1"),
    ("gs://bucket/checkpoints/pi05_libero/", "checkpoints/pi05_libero"),
    (
      "moojink/openvla-7b-oft-finetuned-libero-spatial",
      "openvla-7b-oft...libero-spatial",
    ),
    ("a_laboratory_of_robots/pi05_libero_base", "pi05_libero_base"),
    (
      "/runs/pi05_libero_low_mem_finetune_second_try/29999",
      "pi05_libero...second_try/29999",
    ),
  ],
)
def test_a_long_checkpoint_is_shortened_between_words(address, name):
  assert provenance.short_name(address) == name
