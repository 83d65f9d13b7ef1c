"""`vlatrace train`: its stages, resuming, and its losses' conventions."""

import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments.training import stage as stage_lib
from vlatrace_jax.experiments.training import trainer
from vlatrace_jax.models.tiny import folder as tiny_folder

SHORT = {"batch_size": 4, "episodes": 24}


@pytest.mark.parametrize("name", ["pi05-tiny", "openvla-tiny"])
def test_a_caption_is_scored_without_a_look_ahead(name):
  """Or C0 would learn to copy, and its loss would still fall."""
  family = tiny_folder.Stage(tiny_folder.find(f"{name}/c0")).family
  network = models.load(f"{name}/c0").weights
  images = np.zeros((len(family.cameras), 64, 64, 3), np.uint8)
  score = jax.jit(lambda inputs: family.caption_loss(network, inputs)[1][:2])
  (patches, last), (other_patches, other_last) = (
    score(policy.Inputs(images, *family.caption(text)))
    for text in ("red cube at 3 4", "blue ball at 9 9")
  )
  np.testing.assert_array_equal(patches, other_patches)
  assert np.abs(last - other_last).max() > 0.1


@pytest.mark.slow
def test_one_step_moves_the_weights_of_a_trained_model_a_little(tmp_path):
  settings = trainer.Settings(
    stages=("c2",), steps=(1,), checkpoint="pi05-tiny/c2", **SHORT
  )
  before = tiny_folder.Stage(tiny_folder.find("pi05-tiny/c2"))
  after = tiny_folder.Stage(trainer.train(settings, tmp_path))
  for name in ("vision/patches/kernel", "language/query", "expert/out"):
    old, new = (stage.weights[name].astype(float) for stage in (before, after))
    assert 0 < np.abs(new - old).mean() < 0.1 * old.std(), name
  # This loss is from before the update. It is low only if training feeds the
  # network as it did for the shipped model; predicting zero scores over 4.
  assert after.card["training"]["last_loss"] < 1


@pytest.mark.slow
@pytest.mark.lengthy
def test_each_stage_starts_from_the_last(tmp_path):
  line = "train --family=openvla --steps=2,2,2 --batch_size=4 --episodes=24"
  assert cli.main([*line.split(), f"--output_dir={tmp_path}"]) == 0
  heads = [
    tiny_folder.Stage(tmp_path / stage).weights["head"].astype(float)
    for stage in tiny_folder.STAGES
  ]
  assert np.abs(np.diff(heads, axis=0)).max(axis=(1, 2)).min() > 0
  assert np.abs(heads[2] - heads[0]).max() < 0.25 * heads[0].std()
  assert models.load(tmp_path).digest == models.load(tmp_path / "c2").digest
  assert sorted(it.name for it in tmp_path.glob("c*")) == list(
    tiny_folder.STAGES
  )


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_stopped_run_resumes_to_the_same_weights(
  tmp_path, monkeypatch, caplog
):
  settings = trainer.Settings(
    stages=("c2",),
    steps=(6,),
    checkpoint="pi05-tiny/c1",
    planted_layer=2,
    **SHORT,
  )
  whole = tiny_folder.Stage(trainer.train(settings, tmp_path / "whole"))
  assert np.flatnonzero(whole.weights["expert/out"].any(axis=(1, 2, 3))) == [2]

  def stop(*_):
    raise KeyboardInterrupt

  monkeypatch.setattr(stage_lib, "_SECONDS_PER_CALL", 0)
  monkeypatch.setattr(stage_lib, "_SECONDS_PER_SAVE", -1)
  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(tiny_folder, "write", stop)
    trainer.train(settings, tmp_path / "broken")
  with pytest.raises(errors.UserError, match="seed is 1 now and was 0"):
    trainer.train(dataclasses.replace(settings, seed=1), tmp_path / "broken")
  caplog.set_level("INFO", "vlatrace_jax")
  resumed = tiny_folder.Stage(trainer.train(settings, tmp_path / "broken"))
  assert "resuming at step 5" in caplog.text
  assert resumed.digest == whole.digest


def test_a_stored_run_of_format_1_is_found_finished(tmp_path):
  fixture = pathlib.Path(__file__).parent / "fixtures/training_v1"
  folder = shutil.copytree(fixture, tmp_path / "run")
  line = (
    "train --stages=c2 --checkpoint=pi05-tiny --planted_layer=3 --steps=600"
  )
  assert (
    cli.main([*line.split(), "--episodes=3000", f"--output_dir={folder}"]) == 0
  )
  assert models.load(folder).digest == models.load(fixture).digest


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("notes.txt", "mine", "no training run of ours"),
    ("training.json", "{", "is damaged"),
    ("training.json", json.dumps({"format_version": 3}), "later release"),
  ],
)
def test_another_folder_is_left_alone(tmp_path, name, content, message):
  (tmp_path / name).write_text(content)
  with pytest.raises(errors.UserError, match=message):
    trainer.train(trainer.Settings(**SHORT), tmp_path)
  assert [it.read_text() for it in tmp_path.glob("[!.]*")] == [content]
