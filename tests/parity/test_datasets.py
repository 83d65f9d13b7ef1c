"""The reader against what lerobot's own returned, and on real recordings."""

import json

import numpy as np
import pytest

from tests.parity import reference
import vlatrace_jax as vt


@pytest.mark.parametrize("file", reference.cases("datasets/*.expected.npz"))
def test_frames_are_those_of_lerobots_reader(file):
  folder = file.with_name(file.name.removesuffix(".expected.npz"))
  frames, expected = vt.frames(folder), np.load(file)
  assert len(frames) == expected["episode_lengths"].sum()
  has_videos = (folder / "videos").is_dir()
  cameras = {name[6:] for name in expected if name.startswith("image.")}
  for row, index in enumerate(expected["index"]):
    frame = frames[index]
    assert frame.episode == expected["episode"][row]
    assert frame.step == expected["frame"][row]
    assert frame.instruction == expected["task"][row]
    np.testing.assert_array_equal(frame.state, expected["state"][row])
    np.testing.assert_array_equal(frame.action, expected["action"][row])
    assert frame.images.keys() == cameras
    for camera, image in frame.images.items():
      difference = image.astype(int) - expected[f"image.{camera}"][row]
      assert np.abs(difference).mean() <= (1 if has_videos else 0)


@pytest.mark.parametrize("file", reference.cases("datasets/*/meta/info.json"))
def test_seeking_gives_the_frames_of_reading_in_order(file):
  frames, info = vt.frames(file.parents[1]), json.loads(file.read_text())
  assert len(frames) == info["total_frames"]
  for index, in_order in zip(range(-5, 0), frames[-5:], strict=True):
    sought = frames[index]
    assert sought.action.shape == tuple(info["features"]["action"]["shape"])
    for camera, image in sought.images.items():
      np.testing.assert_array_equal(image, in_order.images[camera])
      assert image.std() > 0
