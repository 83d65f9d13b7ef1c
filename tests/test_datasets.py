"""LeRobot datasets: every frame is the right one, and faults are named."""

import codecs
import json
import shutil

import numpy as np
import pytest

from tests import lerobot_datasets
from tests import releases
import vlatrace_jax as vt
from vlatrace_jax import errors

EPISODES = lerobot_datasets.numbered_episodes([5, 7, 1, 6, 4])
FRAMES = [frame for episode in EPISODES for frame in episode]
VIDEO = "videos/observation.images.front/chunk-000/file-000.mp4"
ROWS = "data/chunk-000/file-000.parquet"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
  return {
    (version, videos): lerobot_datasets.write(
      tmp_path_factory.mktemp("dataset"), EPISODES, version, videos=videos
    )
    for version in ("v2.1", "v3.0")
    for videos in (False, True)
  }


@pytest.fixture
def folder(written, tmp_path):
  # A colon would start a protocol's name for ffmpeg, and %d a numbered series.
  return shutil.copytree(written["v3.0", True], tmp_path / "my: arm %d")


def assert_same(frame, expected, grey_levels=2):
  for name in ("instruction", "episode", "step"):
    assert getattr(frame, name) == getattr(expected, name)
  np.testing.assert_array_equal(frame.state, expected.state)
  np.testing.assert_array_equal(frame.action, expected.action)
  assert list(frame.images) == list(expected.images)
  for camera, image in frame.images.items():
    assert image.dtype == np.uint8
    np.testing.assert_allclose(
      image.astype(int), expected.images[camera], rtol=0, atol=grey_levels
    )


def change_info(folder, change):
  info = json.loads((folder / "meta/info.json").read_text())
  change(info)
  (folder / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("videos", [False, True])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_frames_are_the_same_in_order_and_one_by_one(written, version, videos):
  frames = vt.frames(written[version, videos])
  assert len(frames) == len(FRAMES)
  for frame, expected in zip(frames, FRAMES, strict=True):
    assert_same(frame, expected, grey_levels=2 * videos)
  for index in (0, 4, 5, 6, 11, 12, -1):
    assert_same(frames[index], FRAMES[index], grey_levels=2 * videos)
  with pytest.raises(IndexError):
    frames[len(FRAMES)]


def test_a_larger_sample_only_adds_to_a_smaller_one(written):
  def drawn(count, seed):
    frames = vt.frames(written["v3.0", False], count, seed)
    for frame in frames:
      assert_same(frame, FRAMES[int(frame.state[0])])
    return [int(frame.state[0]) for frame in frames]

  everything = drawn(len(FRAMES), seed=3)
  assert sorted(everything) == list(range(len(FRAMES)))
  assert drawn(6, seed=3) == everything[:6] != drawn(6, seed=4)
  with pytest.raises(errors.UserError, match=f"from 1 to {len(FRAMES)}"):
    drawn(len(FRAMES) + 1, seed=0)


def test_later_actions_stop_at_the_end_of_the_episode(written):
  chunk = vt.frames(written["v3.0", False]).actions_from(3, count=4)
  np.testing.assert_array_equal(chunk[:, 0], [3, 4, np.nan, np.nan])


def test_only_the_chosen_cameras_are_read(folder):
  (folder / VIDEO).unlink()
  assert list(vt.frames(folder, cameras=["top"])[0].images) == ["top"]
  with pytest.raises(errors.UserError, match="Did you mean 'front'"):
    vt.frames(folder, cameras=["frnt"])


def test_only_the_files_that_hold_a_frame_are_fetched(folder, tmp_path):
  published = {
    f"lab/arm/{file.relative_to(folder).as_posix()}": file.read_bytes()
    for file in folder.rglob("*.*")
    if file.is_file()
  }
  with releases.published(published, tmp_path) as server:
    frames = vt.frames("lab/arm")
    assert all("/meta/" in name for name, _ in server.sent)
    server.sent.clear()
    assert_same(frames[13], FRAMES[13])
  assert len(server.sent) == 3
  assert all("file-001" in name for name, _ in server.sent)
  assert frames.address == "lab/arm@" + "c" * 40


@pytest.mark.parametrize(
  ("names", "expected"),
  [
    ([["lift", "grip"]], ("lift", "grip")),
    ({"motors": ["lift", "grip"]}, ("lift", "grip")),
    (["actions"], ("value 0", "value 1")),
    (["one", "too", "many"], ("value 0", "value 1")),
    (None, ("value 0", "value 1")),
  ],
)
def test_the_names_of_joints(folder, names, expected):
  change_info(
    folder, lambda info: info["features"]["action"].update(names=names)
  )
  assert vt.frames(folder).robot.actions == expected


def test_lists_saved_on_windows_are_read(written, tmp_path):
  folder = shutil.copytree(written["v2.1", False], tmp_path / "arm")
  for file in (folder / "meta").iterdir():
    text = file.read_bytes().replace(b"\n", b"\r\n")
    file.write_bytes(codecs.BOM_UTF8 + text + b"\r\n")
  assert_same(vt.frames(folder)[6], FRAMES[6])


def shorten_video(folder):
  images = [frame.images["front"] for frame in FRAMES[:9]]
  lerobot_datasets.write_video(folder.parent / "short.mp4", images)
  shutil.copy(folder.parent / "short.mp4", folder / VIDEO)


def pointer(name):
  text = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
  return lambda folder: (folder / name).write_text(text)


def cut(name):
  return lambda folder: (folder / name).write_bytes(
    (folder / name).read_bytes()[:200]
  )


def setting(**fields):
  return lambda folder: change_info(folder, lambda info: info.update(fields))


@pytest.mark.parametrize(
  ("damage", "message"),
  [
    (pointer(VIDEO), "file-000.mp4 is a Git LFS pointer.*git lfs pull"),
    (pointer("meta/tasks.parquet"), "tasks.parquet is a Git LFS pointer"),
    (cut(VIDEO), "file-000.mp4 is damaged"),
    (cut(ROWS), "file-000.parquet is damaged"),
    (cut("meta/info.json"), "info.json is damaged"),
    (shorten_video, "has 0 frames from 0.317 to 0.350 s"),
    (
      lambda folder: (folder / "videos").rename(folder / "video"),
      "rename that folder to videos/",
    ),
    (
      lambda folder: shutil.copy(
        folder / ROWS.replace("file-000", "file-001"), folder / ROWS
      ),
      "gives episode 1 the frames 0 to 6",
    ),
    (lambda folder: shutil.rmtree(folder / "meta/episodes"), "no Parquet file"),
    (lambda folder: shutil.rmtree(folder / "meta"), "has no meta/info.json"),
    (setting(codebase_version="v1.6"), "the format is v1.6"),
    (setting(data_path="../{file_index}.parquet"), "outside the dataset"),
    (setting(data_path="{episode}.parquet"), "data_path .* lacks 'episode'"),
    (
      lambda folder: change_info(
        folder, lambda info: info["features"]["action"].update(shape=[3])
      ),
      "action has 2 values here, and 3",
    ),
  ],
)
def test_a_broken_folder_is_refused_with_the_cause(folder, damage, message):
  assert_same(vt.frames(folder)[10], FRAMES[10])
  damage(folder)
  with pytest.raises(errors.UserError, match=message):
    vt.frames(folder)[10]


def test_the_folder_above_a_dataset_points_to_it(folder):
  with pytest.raises(errors.UserError, match=r"Did you mean .*my: arm"):
    vt.frames(folder.parent)
