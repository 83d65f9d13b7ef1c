"""The sweep's promises, on a real policy in a toy world."""

import itertools
import json
import pathlib
import shutil
import signal
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pandas
import pytest

from tests import disks
from tests import families
from tests import toy
from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax import sweep
from vlatrace_jax.runs import equivalents
from vlatrace_jax.storage import store

CONDITIONS = ["baseline", "gen_no_image"]
EPISODES = 2 * 3 * 3


def run(policy, folder, suite=None, **options):
  options = {"conditions": CONDITIONS, "trials": 3, "report": False} | options
  return sweep.run(policy, suite or toy.Suite(), output_dir=folder, **options)


def tables(folder):
  return [
    (folder / name).read_text() for name in (store.EPISODES, store.SUMMARY)
  ]


def contents(folder):
  return {it: it.read_bytes() for it in folder.rglob("[!.]*") if it.is_file()}


def stop_after(steps):
  count = itertools.count(1)

  def step():
    if next(count) == steps:
      raise KeyboardInterrupt

  return toy.Suite(after_step=step)


@pytest.fixture(scope="module")
def unbroken(policy, tmp_path_factory):
  return run(policy, tmp_path_factory.mktemp("run"))


@pytest.fixture
def stored(unbroken, tmp_path):
  return shutil.copytree(unbroken.folder, tmp_path, dirs_exist_ok=True)


def test_the_tables_agree_with_each_other(unbroken):
  episodes = pandas.read_csv(unbroken.folder / store.EPISODES)
  assert (
    len(episodes.drop_duplicates(["condition", "task", "trial"])) == EPISODES
  )
  assert set(episodes["outcome"]) == {"success", "failure"}
  assert set(episodes.query("outcome == 'failure'")["steps"]) == {17}
  assert episodes["steps"].min() < 17
  assert episodes["hand_x"].is_unique
  for row in pandas.read_csv(unbroken.folder / store.SUMMARY).itertuples():
    outcomes = episodes[episodes["condition"] == row.condition]["outcome"]
    assert (row.episodes, row.successes) == (9, (outcomes == "success").sum())
    assert row.ci_low <= row.rate == pytest.approx(row.successes / 9)
    assert row.comparable
  assert unbroken.notes == ()


@pytest.mark.parametrize("batch_size", [1, 7])
def test_batch_size_and_order_change_nothing(
  policy, unbroken, tmp_path, batch_size
):
  run(
    policy,
    tmp_path,
    batch_size=batch_size,
    conditions=CONDITIONS[::-1],
    tasks=[2, 0, 1],
  )
  for ours, theirs in zip(
    tables(tmp_path), tables(unbroken.folder), strict=True
  ):
    assert sorted(ours.splitlines()) == sorted(theirs.splitlines())


def test_conditions_share_their_starts_and_noise(policy, tmp_path, monkeypatch):
  # The last layer's prefill cannot matter, yet it is another mask.
  monkeypatch.setattr(equivalents, "originals", lambda *_: {})  # So play it.
  suite = toy.Suite()
  episodes = run(
    policy, tmp_path, suite, conditions=["baseline", "prefill@2"]
  ).episodes
  assert len(suite.resets) == EPISODES
  first, second = episodes["hand_x"].to_numpy().reshape(2, -1)
  np.testing.assert_array_equal(first, second)


def test_the_seed_changes_the_noise_alone(policy, unbroken, tmp_path):
  episodes = run(policy, tmp_path, seed=1).episodes
  assert episodes["start"].equals(unbroken.episodes["start"])
  assert (episodes["hand_x"] != unbroken.episodes["hand_x"]).all()


def test_conditions_and_windows_share_one_program(
  policy, tmp_path, monkeypatch
):
  traces = families.watch_traces(monkeypatch)
  results = run(
    policy,
    tmp_path,
    tasks=[0, 2],
    trials=1,
    windows=["all", 1, 3],
    heads=["all", 1],
  )
  assert len(results.summary) == 1 + 2 * 7
  assert len(traces) == 1


def test_identical_masks_run_once_and_each_label_gets_rows(policy, stored):
  suite = toy.Suite()
  results = run(
    policy, stored, suite, conditions=["action:image", "gen_no_image@1w3"]
  )
  assert suite.resets == []
  assert len(results.episodes) == 2 * EPISODES
  assert results.summary["successes"][1:].nunique() == 1


def test_a_rerun_adds_only_what_is_missing(policy, unbroken, tmp_path):
  run(policy, tmp_path, conditions=["baseline"], trials=2, tasks=[0, 2])
  suite = toy.Suite()
  run(policy, tmp_path, suite)
  assert len(suite.resets) == EPISODES - 4
  assert tables(tmp_path) == tables(unbroken.folder)
  assert (
    len(run(policy, tmp_path, toy.Suite("other"), max_steps=3).summary) == 4
  )


def test_rates_wait_for_complete_cells(policy, stored, tmp_path_factory):
  before = sweep.read(stored).summary
  with pytest.raises(KeyboardInterrupt):
    run(
      policy,
      stored,
      stop_after(9),
      trials=6,
      conditions=[*CONDITIONS, "prefill"],
    )
  results = sweep.read(stored)
  assert len(results.episodes) > EPISODES
  assert results.summary.equals(before)
  assert "still to run: 3" in results.notes[0]


def test_a_folder_without_episodes_takes_any_settings(
  policy, unbroken, tmp_path
):
  with pytest.raises(KeyboardInterrupt):
    run(policy, tmp_path, stop_after(1), seed=5, conditions=["prefill"])
  assert sweep.read(tmp_path).summary.empty
  run(policy, tmp_path)
  assert tables(tmp_path) == tables(unbroken.folder)


def test_unequal_cells_are_pointed_out(policy, stored):
  notes = run(
    policy, stored, conditions=["baseline"], tasks=[0], trials=4
  ).notes
  assert "not paired" in notes[0]
  assert "unequal trials" in notes[1]


_KILLED = """
import itertools, os, signal, sys
from tests import test_sweep, toy
from vlatrace_jax.system import compilation
compilation.keep_programs()
checkpoint, folder, moment = sys.argv[1:]
count, fsync = itertools.count(1), os.fsync
def die_or_fsync(file):
  if next(count) == int(moment):
    os.kill(os.getpid(), signal.SIGKILL)
  fsync(file)
os.fsync = die_or_fsync
test_sweep.run(toy.load_policy(checkpoint), folder)
"""


@pytest.mark.parametrize("moment", [1, 3, 4, 8])
def test_a_killed_run_resumes_to_the_same_tables(
  checkpoint, policy, unbroken, tmp_path, moment
):
  line = [sys.executable, "-c", _KILLED, checkpoint, tmp_path, str(moment)]
  killed = subprocess.run(line, cwd=pathlib.Path(__file__).parents[1])
  assert killed.returncode == -signal.SIGKILL
  finished = len(store.read(tmp_path).entries)
  assert finished < EPISODES and (finished > 0) == (moment > 2)
  if finished:
    with (tmp_path / store.JOURNAL).open("a") as journal:
      journal.write('{"knockout": "cut sh')
  suite = toy.Suite()
  run(policy, tmp_path, suite, batch_size=3)
  assert len(suite.resets) == EPISODES - finished
  assert tables(tmp_path) == tables(unbroken.folder)
  assert len(store.read(tmp_path).entries) == EPISODES


@pytest.mark.parametrize(
  ("flag", "value"),
  [
    ("seed", 1),
    ("max_steps", 5),
    ("physics", "warp"),
    ("env_seed", 0),
    ("dtype", "bfloat16"),
    ("action_horizon", 12),
    ("state_in_prompt", True),
    ("extra_delta_transform", True),
    ("replan_steps", 4),
    ("checkpoint", None),
    ("starts_dir", None),
  ],
)
def test_what_would_alter_stored_episodes_is_refused(
  checkpoint, policy, stored, tmp_path_factory, flag, value
):
  before, suite, options = contents(stored), toy.Suite(), {}
  if flag == "checkpoint":
    policy = toy.load_policy(
      toy.write_checkpoint(tmp_path_factory.mktemp("b"), 1)
    )
  elif flag == "starts_dir":
    suite.revision = "second"
  elif flag == "env_seed":
    suite.env_seed = value
  elif flag in policy.description.settings:
    policy = toy.load_policy(checkpoint, **{flag: value})
  else:
    options = {flag: value}
  with pytest.raises(errors.UserError, match=flag):
    run(policy, stored, suite, trials=4, **options)
  assert contents(stored) == before


def test_auto_physics_follows_the_folder(policy, tmp_path):
  run(policy, tmp_path, physics="warp", trials=1, tasks=[0])
  run(policy, tmp_path, trials=2, tasks=[0])
  assert store.read_settings(tmp_path)["physics"] == "warp"


def test_a_second_writer_is_refused(policy, stored):
  before = contents(stored)
  with (
    store.writing(stored),
    pytest.raises(errors.UserError, match="Another process"),
  ):
    run(policy, stored, trials=4)
  assert contents(stored) == before


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    (store.MANIFEST, None, "no run of ours"),
    (store.MANIFEST, "{}", "is not ours"),
    (store.MANIFEST, json.dumps({"format_version": 99}), "Upgrade"),
    (store.JOURNAL, None, "would be lost"),
    (store.JOURNAL, "nonsense\n", "Line 1"),
  ],
)
def test_a_damaged_or_foreign_folder_is_left_alone(
  policy, stored, name, content, message
):
  (stored / name).unlink()
  if content:
    (stored / name).write_text(content)
  before = contents(stored)
  with pytest.raises(errors.UserError, match=message):
    run(policy, stored)
  assert contents(stored) == before


def test_episodes_from_two_kinds_of_device_are_noted(
  policy, stored, monkeypatch
):
  first = devices.kind()
  monkeypatch.setattr(devices, "kind", lambda: "TPU v4")
  assert "more than one" not in " ".join(run(policy, stored).notes)
  notes = " ".join(run(policy, stored, trials=4).notes)
  assert f"kind of device: {', '.join(sorted([first, 'TPU v4']))}." in notes


def test_errors_are_not_failures(policy, tmp_path, monkeypatch):
  results = run(policy, tmp_path / "a", toy.Suite(diverging={(0, 1), (2, 2)}))
  assert (
    results.summary[["episodes", "errors"]].to_numpy().tolist() == [[7, 2]] * 2
  )
  assert results.summary["rate"].equals(results.summary["successes"] / 7)
  assert "simulator diverged: 4" in results.notes[0]
  monkeypatch.setattr(policy, "to_env", lambda *_: np.full((10, 7), np.nan))
  results = run(policy, tmp_path / "b", tasks=[0])
  assert set(results.episodes["error"]) == {"non-finite action"}
  assert results.summary["rate"].isna().all()


def test_a_cut_step_limit_is_not_comparable(policy, tmp_path):
  results = run(policy, tmp_path, max_steps=7, trials=1, tasks=[0])
  assert results.episodes["steps"].max() == 7
  assert not results.summary["comparable"].any()
  assert "after 7 steps instead of 17" in results.notes[0]


@pytest.mark.parametrize("afterwards", [False, True])
def test_videos_have_every_step_and_change_nothing(
  policy, unbroken, stored, afterwards
):
  folder = stored if afterwards else stored / "new"
  results = run(policy, folder, videos=3)
  assert tables(folder) == tables(unbroken.folder)
  filmed = results.episodes.query("trial == 0").iloc[[0, 3, 1]]
  assert len(list((folder / "videos").iterdir())) == 3
  for row in filmed.itertuples():
    file = f"videos/toy_task{row.task}_trial0_{row.condition}.{row.outcome}.mp4"
    assert (
      imageio_ffmpeg.count_frames_and_secs(folder / file)[0] == row.steps + 1
    )
  suite = toy.Suite()
  run(policy, folder, suite, videos=3)
  assert suite.resets == []


class Approximate(toy.Suite):
  def with_renderer(self, name):
    self.renderer = name
    return self

  def engine_caveats(self, physics):
    return ["its physics is approximate"] * (physics == "mjx")


def test_an_engine_is_labelled_and_a_renderer_stays_with_its_folder(
  policy, stored, tmp_path_factory
):
  folder, small = tmp_path_factory.mktemp("warp"), {"tasks": [0], "trials": 1}
  results = run(
    policy, folder, Approximate(), physics="mjx", renderer="warp", **small
  )
  assert not results.summary["comparable"].any()
  assert "approximate" in results.notes[0]
  run(policy, folder, suite := Approximate(), **small)
  assert suite.renderer == "warp"
  for place, other in [(folder, "gl"), (stored, "warp")]:
    with pytest.raises(errors.UserError, match=f"renderer is {other} now"):
      run(policy, place, Approximate(), renderer=other)
  with pytest.raises(errors.UserError, match="draws its own images"):
    run(policy, stored, renderer="warp")


def test_a_mistyped_number_of_trials_is_forgotten_once_corrected(stored):
  with store.writing(stored) as writer:
    (first,) = runs = writer.manifest.runs
    runs.append(first | {"trials": 10**12})  # Too many ever to list.
    writer.save_manifest()
    assert "still to run: 2" in sweep.read(stored).notes[0]
    runs.append(first | {"tasks": {"toy": [0, 1]}})
    writer.save_manifest()
    assert "still to run: 2" in sweep.read(stored).notes[0]  # For task 2.
    runs.append(first)
    writer.save_manifest()
  results = sweep.read(stored)
  assert results.notes == ()
  assert results.summary["episodes"].tolist() == [9, 9]


def test_a_sweep_stopped_by_a_full_disk_resumes(policy, unbroken, tmp_path):
  with disks.filling_up(after=700), pytest.raises(OSError, match="No space"):
    run(policy, tmp_path)
  finished, suite = len(store.read(tmp_path).entries), toy.Suite()
  run(policy, tmp_path, suite)
  assert len(suite.resets) == EPISODES - finished
  assert tables(tmp_path) == tables(unbroken.folder)


def test_an_older_manifest_is_refused_with_a_fix_that_works(policy, stored):
  older = (stored / store.MANIFEST).read_bytes()
  run(policy, stored, trials=4)
  expected = tables(stored)
  (stored / store.MANIFEST).write_bytes(older)
  before = contents(stored)
  with pytest.raises(errors.UserError, match=f"from line {EPISODES + 1} on"):
    sweep.read(stored)
  with pytest.raises(errors.UserError, match="is older than"):
    run(policy, stored, trials=4)
  assert contents(stored) == before
  (stored / store.EPISODES).unlink()
  lines = (stored / store.JOURNAL).read_text().splitlines(keepends=True)
  (stored / store.JOURNAL).write_text("".join(lines[:EPISODES]))
  run(policy, stored, trials=4)
  assert tables(stored) == expected
