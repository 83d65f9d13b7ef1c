"""LIBERO drawn by `mjx.render`, against our OpenGL pictures."""

import contextlib
import dataclasses

import numpy as np
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import task as task_lib


def test_an_unknown_renderer_is_refused():
  with pytest.raises(errors.UserError, match=r"renderer 'wrap'.*warp"):
    envs.load("libero_goal").with_renderer("wrap")


@libero_files.needed
@pytest.mark.lengthy
@pytest.mark.parametrize("renderer", [libero_files.WARP])
def test_it_is_labelled_and_shows_burners_paint_and_masks(renderer):
  suite = envs.load("libero_10")
  traced = suite.with_renderer(renderer)
  assert (suite.renderer, suite.caveats(2)) == ("gl", [])
  assert "its images are approximate" in traced.caveats(2)[0]
  paint = task_lib.Change("recolour", "moka_pot_1", colour="blue")
  blue = dataclasses.replace(suite.brief(2), changes=(paint,))

  def draw(suite):
    world = suite.open([2], physics="mujoco", slots=3, edited=[(2, blue)])
    with contextlib.closing(world):
      start = suite.start(2, 1)
      lit = start.seen_qpos.copy()
      lit[world.model.joint("flat_stove_1_button").qposadr] = 1
      world.place(2, 2, dataclasses.replace(start, seen_qpos=lit), blue)
      world.reset(0, 2, 0)
      return world.observe([2, 0], ["wrist", "main"], masks=True)

  ours, theirs = draw(traced), draw(suite)
  error = np.abs(ours.images.astype(int) - theirs.images).mean(axis=(2, 3, 4))
  assert error.max() < 8
  assert (ours.masks == theirs.masks).mean(axis=(2, 3)).min() > 0.99
  for channel in (0, 2):  # The burner and the paint, in the main camera.
    counts = [
      (it[..., channel] > it[..., 1] + 80.0).sum(axis=(1, 2))
      for it in (ours.images[:, 1], theirs.images[:, 1])
    ]
    np.testing.assert_allclose(*counts, rtol=0.3)
    assert counts[0][0] > 50
