"""Open-loop probes on a dataset: `--data` in place of `--suite`."""

import json
import pathlib
import re
import shutil

import numpy as np
import pandas
import pytest
from scipy import stats as scipy_stats

from tests import lerobot_datasets
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import stats
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.probes.recordings import effects as effects_lib
from vlatrace_jax.probes.recordings import findings
from vlatrace_jax.probes.recordings import folder as folder_lib
from vlatrace_jax.probes.recordings import study
from vlatrace_jax.report import page

FIXTURE = pathlib.Path(__file__).parent / "fixtures/data_v1"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
  episodes = lerobot_datasets.rolled_out(
    models.load("pi05-tiny"), envs.load("tabletop_goal"), trials=2
  )
  names = {"main": "front", "wrist": "hand"}
  episodes = [[frame.renamed(names) for frame in one] for one in episodes]
  return lerobot_datasets.write(tmp_path_factory.mktemp("arm"), episodes)


@pytest.fixture
def no_figures(monkeypatch):
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])


def run(command, dataset, folder, *more):
  return cli.main(
    [
      command,
      f"--data={dataset}",
      "--data_cameras=front,hand",
      "--sample_count=40",
      f"--output_dir={folder}",
      *more,
    ]
  )


def effects_in(folder):
  return pandas.read_csv(folder / "effects.csv", index_col="condition")


@pytest.fixture(scope="module")
def traced(dataset, tmp_path_factory):
  folder = tmp_path_factory.mktemp("runs") / "trace"
  fewer = ["--stages=pi05-tiny/c2", "--conditions=gen_no_image"]
  assert run("trace", dataset, folder, *fewer) == 0
  return folder


@pytest.mark.slow
def test_it_names_the_camera_and_the_layers_that_rollouts_do(traced, tmp_path):
  layers = [f"gen_no_image@{layer}w1" for layer in range(6)]
  summary = sweep.run(
    models.load("pi05-tiny"),
    [envs.load("tabletop_goal")],
    conditions=["action:main", "action:wrist", *layers],
    trials=3,
    report=False,
    output_dir=tmp_path,
  ).summary
  rates = summary.set_index("condition")["rate"]
  moved = effects_in(traced)["moved"]
  assert rates["action:wrist"] < rates["action:main"]
  assert moved["action:wrist"] > moved["action:main"]
  assert moved["swap_camera=hand"] > moved["swap_camera=front"]
  assert moved[layers].idxmax() == rates[layers].idxmin()


@pytest.mark.slow
def test_the_report_answers_an_owners_questions(traced):
  text = (traced / "report.html").read_text()
  for sentence in [
    "It uses the camera hand.",
    "It uses the instruction.",
    "It does not use the robot&#39;s state.",  # pi05-tiny is given none.
    "gen_no_image matters most at layer",
    "leave out joint_3, joint_4, joint_5",  # The tabletop's hand cannot turn.
    "CKA&#39;s samples are frames of the camera front",
  ]:
    assert sentence in text
  shown = text.partition("<body>")[2].partition("<script")[0]
  assert "How it was made" in shown and "success" not in shown.lower()
  assert (traced / "figures/saliency.png").exists()


@pytest.mark.slow
def test_a_rerun_adds_only_what_is_new(
  dataset, traced, tmp_path, monkeypatch, capsys, no_figures
):
  folder = shutil.copytree(traced, tmp_path / "again")
  before, act, counts = effects_in(folder), study.DataStudy._act, []

  def counted(self, queries):
    counts.append(len(queries))
    return act(self, queries)

  monkeypatch.setattr(study.DataStudy, "_act", counted)
  first, *_ = envs.load("tabletop_goal").tasks
  edits = tmp_path / "edits.csv"
  edits.write_text(
    f"id,original,instruction\nsame,{first.instruction},{first.instruction}\n"
  )
  assert run("edit", dataset, folder, f"--edits={edits}") == 0
  after = effects_in(folder)
  assert counts == [after.at["edit=same", "frames"]] and 0 < counts[0] < 40
  assert after.at["edit=same", "moved"] == 0
  assert after["moved"].drop("edit=same").equals(before["moved"])

  assert run("mask", dataset, folder, "--data_cameras=hand,front") == 2
  assert "--data_cameras is ['hand', 'front'] now" in capsys.readouterr().err


@pytest.mark.slow
def test_a_screen_ranks_for_a_sweep(dataset, tmp_path, no_figures):
  flags = ["--conditions=gen_no_text", "--windows=all", "--heads=all"]
  assert run("screen", dataset, tmp_path, *flags) == 0
  ranking = pandas.read_csv(tmp_path / "ranking.csv")
  assert {*ranking["condition"]} == {
    "gen_no_text",
    "action:main",
    "action:wrist",
  }
  assert ranking["moved"].is_monotonic_decreasing


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    (["mask", "--trials=3"], "--trials has no meaning"),
    (["trace", "--suite=tabletop_goal"], "--suite has no meaning"),
    (["mask"], "reads the cameras main, wrist, and the dataset has front, top"),
    (["mask", "--data_cameras=front,top"], "7 action values.* 2"),
    (["cka", "--data_cameras=front,top"], "must name one camera"),
  ],
)
def test_what_cannot_be_run_is_refused(tmp_path, capsys, arguments, message):
  episodes = lerobot_datasets.numbered_episodes(
    [3, 3], cameras=[("front", 16, 16), ("top", 16, 16)]
  )
  dataset = lerobot_datasets.write(tmp_path / "arm", episodes)
  given = [f"--data={dataset}", f"--output_dir={tmp_path / 'out'}"]
  assert cli.main([*arguments, *given]) == 2
  assert re.search(message, capsys.readouterr().err)
  assert not list(tmp_path.glob("out/arrays/*"))


def planted(path, shifts):
  """Stores conditions that shift the first of two joints by known amounts."""
  rng = np.random.default_rng(0)
  recorded = rng.choice([-1.0, 1.0], (40, 3, 1)) * [2, 50]
  recorded[20:] = -recorded[:20]  # So that the deviations are exactly 2 and 50.
  recorded[[0, 20], 2] = np.nan
  baseline = np.nan_to_num(recorded) + np.array([0.2, 5])
  folder = folder_lib.Folder(path)
  folder.begin(
    {"data_cameras": ["front", "top"]},
    origins={},
    versions={},
    dataset={"joints": ["lift", "grip"], "unread_cameras": []},
  )
  folder.write(
    folder_lib.FRAMES,
    {
      "episode": np.arange(40) // 4,
      "step": np.arange(40) % 4,
      "recorded": recorded,
      "baseline": baseline,
    },
  )
  for number, (label, shift) in enumerate(shifts.items()):
    actions = baseline + np.multiply.outer(shift, [1, 0]).reshape(-1, 1, 2)
    folder.write(str(number), {"rows": np.arange(40), "actions": actions})
    folder.list_condition(
      label, {"file": str(number), "group": "", "title": ""}
    )
  return effects_lib.Effects(folder)


def test_effects_are_in_the_robots_units_and_in_deviations(tmp_path):
  effects = planted(tmp_path, {"swap_all": -0.6})
  by_joint = effects.by_joint.set_index("joint")
  np.testing.assert_allclose(by_joint["moved"], [0.15, 0.6, 0])
  # The error of 0.2 becomes one of 0.4, on the other side.
  np.testing.assert_allclose(by_joint["error_change"], [0.05, 0.2, 0])
  np.testing.assert_allclose(effects.baseline["error"], [0.1, 0.2, 5])


def test_findings_follow_planted_effects(tmp_path):
  effects = planted(
    tmp_path,
    {
      "swap_all": 4.0,
      "swap_camera=front": np.resize([0.01, -0.01], 40),
      "swap_camera=top": 0.0,
      "swap_state": 4.0,
      "swap_all_but_state": np.resize([0.01, -0.01], 40),
      "swap_instruction": np.repeat([5.0, 0], [4, 36]),  # In one episode only.
    },
  )
  front, top = findings.cameras(effects)
  assert front.startswith("It hardly uses the camera front")
  assert top.startswith("It does not use the camera top")
  assert "It follows little but its state" in findings.state(effects)[0]
  assert "leave open" in findings.instruction(effects)[0]


def test_the_test_over_episodes_is_students():
  means = np.random.default_rng(0).normal(0.5, 1, (9, 3))
  np.testing.assert_allclose(
    stats.ratio_p(4 * means, np.full_like(means, 4)),
    scipy_stats.ttest_1samp(means, 0).pvalue,
  )


def test_a_stored_folder_gives_its_report(tmp_path, capsys, no_figures):
  folder = shutil.copytree(FIXTURE, tmp_path / "old")
  assert (
    json.loads((folder / "manifest.json").read_text())["format_version"] == 1
  )
  assert cli.main(["report", str(folder)]) == 0
  assert "It uses the camera hand." in capsys.readouterr().out
  now = effects_lib.Effects(folder_lib.Folder(folder)).overall
  np.testing.assert_allclose(now["moved"], effects_in(FIXTURE)["moved"])


@pytest.mark.slow
def test_a_traces_patching_map_finds_the_instruction_in_its_tokens(traced):
  table = pandas.read_csv(traced / "patch/patching.csv")
  first = table.query("site == 'prefix.resid_pre' and layer == 0")
  shares = first.set_index("role")["share"]
  assert shares["instruction"] > 0.3 and abs(shares["image"]) < 1e-3


@pytest.mark.slow
def test_the_recorded_state_is_read_out_of_the_images(
  dataset, tmp_path, no_figures
):
  more = ["--sites=prefix.resid_pre", "--sample_count=120"]
  assert run("linear_probe", dataset, tmp_path, *more) == 0
  table = pandas.read_csv(tmp_path / "linear_probe/read_outs.csv")
  scores = table.set_index(["variable", "role", "layer"])["score"]
  # pi05-tiny is not given the state, and words see the images only later.
  assert scores["state", "image", 3] > 0.5 > scores["state", "instruction", 0]
  assert "Linear read-outs" in (tmp_path / "report.html").read_text()
