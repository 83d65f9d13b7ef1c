"""Stored actions give the stored episode, with no policy."""

import shutil

import imageio_ffmpeg
import numpy as np
import pytest

from tests import libero_files
from tests import scripted
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.runs import opening
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories

pytestmark = pytest.mark.slow

EDITED = "edit=other+target_black"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
  """One task, in which a blind policy fails at every start."""
  root = tmp_path_factory.mktemp("replay")
  edits = root / "edits.csv"
  edits.write_text(
    "id,task,instruction,goal\nother,0,lift the ball,on ball mat\n"
  )
  sweep.run(
    models.load(),
    envs.load("tabletop_goal"),
    conditions=["baseline", "gen_no_image", EDITED],
    edits=edits,
    tasks=[0],
    trials=7,
    seed=3,
    output_dir=root / "run",
    report=False,
  )
  edits.unlink()
  return root / "run"


@pytest.fixture
def folder(swept, tmp_path):
  return shutil.copytree(swept, tmp_path / "run")


def key_of(folder, label, trial):
  digest = store.read(folder).manifest.conditions[label]
  return store.Key(digest, "tabletop_goal", 0, trial)


def frames_of(video):
  reader = imageio_ffmpeg.read_frames(str(video))
  width, height = next(reader)["size"]
  return [np.frombuffer(one, "u1").reshape(height, width, 3) for one in reader]


def test_every_episode_keeps_its_actions_path_and_kind(swept):
  for key, entry in store.read(swept).entries.items():
    actions, path = trajectories.read(swept, key)
    assert actions.shape == (entry.steps, 7)
    hand = [entry.hand_x, entry.hand_y, entry.hand_z]
    np.testing.assert_allclose(path.hand[-1], hand, atol=1e-3)
    first_touches = {
      thing: int(touching.argmax()) + 1
      for thing, touching in zip(path.things, path.touching.T, strict=True)
      if touching.any()
    }
    assert first_touches == entry.touched
  episodes = sweep.read(swept).episodes
  assert list(episodes["failure"] != "") == list(
    episodes["outcome"] == "failure"
  )
  assert "unknown" not in set(episodes["failure"])


def test_a_sweep_keeps_images_of_a_start_that_ended_differently(folder):
  # Make the first start, whose images every condition keeps, end alike.
  journal = folder / store.JOURNAL
  blind = key_of(folder, "gen_no_image", 0).condition_digest
  lines = [
    line.replace('"outcome": "failure"', '"outcome": "success"')
    if blind in line and '"trial": 0' in line
    else line
    for line in journal.read_text().splitlines(keepends=True)
  ]
  journal.write_text("".join(lines))
  examples = [
    key_of(folder, label, 1) for label in ("baseline", "gen_no_image")
  ]
  assert artifacts.keys_with_stills(folder, ["tabletop_goal"]).isdisjoint(
    examples
  )
  flags = "--suite=tabletop_goal --tasks=0 --trials=7 --seed=3"
  line = f"knockout --conditions=baseline,gen_no_image {flags}"
  assert cli.main([*line.split(), f"--output_dir={folder}"]) == 0
  before, after = (artifacts.stills(folder, key) for key in examples)
  assert list(after) == [0, 8, 20, 28, 40, 48]
  np.testing.assert_allclose(before[0], after[0], atol=20)


@pytest.mark.parametrize("label", ["baseline", "gen_no_image", EDITED])
def test_a_replay_needs_no_model_and_no_list(
  folder, monkeypatch, capsys, label
):
  monkeypatch.setattr(opening, "open_checkpoint", None)
  line = [
    "replay",
    str(folder),
    f"--condition={label}",
    "--task=0",
    "--trial=2",
  ]
  assert cli.main(line) == 0
  stored = store.read(folder).entries[key_of(folder, label, 2)]
  assert f"as stored: {stored.outcome} after" in capsys.readouterr().out
  (video,) = (folder / "videos").glob(f"*.{stored.outcome}.mp4")
  frames = frames_of(video)
  assert len(frames) == stored.steps + 1
  has_black = (frames[0].max(axis=-1) < 12).mean() > 0.005
  assert has_black == (label == EDITED)


def test_a_replay_that_ends_otherwise_says_so(folder, capsys):
  key = key_of(folder, "baseline", 0)
  actions, path = trajectories.read(folder, key)
  trajectories.write(folder, key, trajectories.Trajectory(-actions, path))
  assert cli.main(["replay", str(folder)]) == 1
  assert "did not end as the stored episode" in capsys.readouterr().out
  assert [file.suffixes[-2] for file in folder.glob("videos/*")] == [".differs"]


def test_without_actions_the_policy_runs_again(folder, capsys):
  shutil.rmtree(folder / trajectories.FOLDER)
  assert cli.main(["replay", str(folder), "--trial=4"]) == 0
  assert "ended as stored: success" in capsys.readouterr().out
  assert cli.main(["replay", str(folder), "--checkpoint=pi05-tiny/c1"]) == 2
  assert "other weights" in capsys.readouterr().err


def test_trajectories_can_be_left_out(tmp_path):
  flags = "--suite=tabletop_goal --tasks=0 --trials=1 --max_steps=2"
  line = f"knockout --conditions=baseline --notrajectories {flags}"
  assert cli.main([*line.split(), f"--output_dir={tmp_path}"]) == 0
  assert not (tmp_path / trajectories.FOLDER).exists()
  assert list(sweep.read(tmp_path).episodes["failure"]) == ["touched_nothing"]


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--condition=gen_no_imag", "Did you mean 'gen_no_image'"),
    ("--trial=7", "has no trial 7"),
    ("--task=-1", "has no trial 0 of tabletop_goal task -1"),
    ("--suite=tabletop_long", "Choose from: tabletop_goal"),
  ],
)
def test_an_episode_that_is_not_there_is_refused(swept, capsys, flag, message):
  assert cli.main(["replay", str(swept), flag]) == 2
  assert message in capsys.readouterr().err


def test_a_damaged_trajectory_is_named(folder, capsys):
  file = trajectories.file(folder, key_of(folder, "baseline", 0))
  file.write_bytes(file.read_bytes()[:100])
  assert cli.main(["replay", str(folder)]) == 2
  assert f"{file} is damaged" in capsys.readouterr().err


@libero_files.needed
def test_a_libero_episode_replays_exactly(tmp_path, monkeypatch, capsys):
  scripted.in_libero(monkeypatch, "alphabet_soup_1", "basket_1")
  sweep.run(
    models.load("pi05-tiny-libero", replan_steps=1),
    envs.load("libero_object"),
    conditions=["baseline"],
    tasks=[0],
    trials=1,
    max_steps=4,
    output_dir=tmp_path,
    report=False,
  )
  assert cli.main(["replay", str(tmp_path)]) == 0
  assert "ended as stored: failure after 4 steps" in capsys.readouterr().out
