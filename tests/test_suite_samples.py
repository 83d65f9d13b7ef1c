"""The frames of a suite that a CKA study is shown."""

import numpy as np
import pytest

from tests import toy
from vlatrace_jax import errors
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.probes.representations import suite_samples


def take(folder, open_policy, count=6, kind=None):
  sampler = suite_samples.Sampler(
    folder, samples.Choice(count), kind=kind, open_policy=open_policy
  )
  taken = sampler.take("toy", [toy.Suite()], usual=suite_samples.ROLLOUTS)
  return taken, " ".join(sampler.notes)


def cannot_act():
  raise errors.UserError("It has no statistics.")


def test_frames_come_from_whole_rollouts_and_are_kept(policy, tmp_path):
  few, notes = take(tmp_path, lambda: policy)
  assert "frames from rollouts of" in notes and "first frames" not in notes
  # No episode here has five replans, so this takes further trials.
  many, _ = take(tmp_path, lambda: policy, count=18)
  assert sorted(sample.group for sample in many) == sorted(
    ["toy/0", "toy/1", "toy/2"] * 6
  )
  assert {sample.id.rpartition("step")[2] for sample in many} >= {"0", "5"}
  assert len({sample.image().tobytes() for sample in many}) == 18
  digests = [(sample.id, sample.digest) for sample in many]
  assert {(sample.id, sample.digest) for sample in few} < set(digests)

  stored, _ = take(tmp_path, cannot_act, count=18)
  assert [(sample.id, sample.digest) for sample in stored] == digests
  with pytest.raises(errors.UserError, match="cannot be rolled out"):
    take(tmp_path, cannot_act, count=45)
  with pytest.raises(errors.UserError, match="Lower sample_count"):
    take(tmp_path, cannot_act, count=300)


def test_a_draw_is_uniform_over_an_episodes_steps(tmp_path):
  class Query:
    class shown:
      images = {"main": np.zeros((1, 1, 3), np.uint8)}  # noqa: RUF012

  steps = []
  for seed in range(200):
    draw = suite_samples._Draw(tmp_path / "draw.npz", seed=[seed])
    for step in range(20):
      draw.offer(step, Query)
    steps += [step for _, step, _ in draw._kept]
  # Each of 20 steps is expected 50 times, with a deviation of 6.
  assert len(steps) == 1000 and np.ptp(np.bincount(steps, minlength=20)) < 35


def test_first_frames_are_labelled_with_their_reason(policy, tmp_path):
  first, notes = take(tmp_path, cannot_act)
  assert "first frames" in notes and "It has no statistics." in notes
  with pytest.raises(errors.UserError, match="It has no statistics"):
    take(tmp_path, cannot_act, kind="rollouts")

  (tmp_path / "banks/toy").mkdir(parents=True)  # As an earlier release left it.
  resumed, notes = take(tmp_path, lambda: policy)
  assert [sample.id for sample in resumed] == [sample.id for sample in first]
  assert "This folder began with them" in notes
