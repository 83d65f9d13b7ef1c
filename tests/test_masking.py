"""The fills, and masks as conditions of a sweep."""

import dataclasses

import numpy as np
import pytest
from scipy import ndimage

from tests import toy
from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax import sweep
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import masking
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store


def by_the_rules(fill, image, mask):
  filled = np.zeros_like(image)
  if fill == "background":
    ring = ndimage.binary_dilation(mask, np.ones((17, 17))) & ~mask
    if ring.any():
      filled[:] = image[ring].mean(axis=0).round()
  if fill == "mosaic":
    for top in range(0, len(image), 8):
      for left in range(0, image.shape[1], 8):
        block = np.s_[top : top + 8, left : left + 8]
        filled[block] = image[block].mean(axis=(0, 1)).round()
  return np.where(mask[..., None], filled, image)


@pytest.mark.parametrize("fill", masking.FILLS)
@pytest.mark.parametrize("shape", [(256, 256), (37, 52)])
def test_the_fills_follow_the_authors_rules(fill, shape):
  rng = np.random.default_rng(0)
  images = rng.integers(0, 256, (5, *shape, 3), np.uint8)
  masks = (
    rng.random((5, *shape)) < np.array([0, 1, 0.3, 1e-3, 0])[:, None, None]
  )
  masks[4, 3:20, -9:] = True
  expected = [by_the_rules(fill, *it) for it in zip(images, masks, strict=True)]
  scene = base.Scene(
    instances=("background", "it"),
    targets=("it",),
    masks=masks.astype(np.uint8),
  )
  frame = observations.Frame.from_stacked("", "abcde", images)
  shown = masking.VisualMask("target", fill).on_frame(frame, scene)
  np.testing.assert_array_equal(shown.stacked("abcde"), expected)


def test_a_mask_that_would_hide_nothing_is_refused():
  scene = base.Scene(instances=("background", "it"), targets=("it",))
  with pytest.raises(errors.UserError, match="would hide nothing"):
    masking.VisualMask("gripper", "black").on_device(scene)


def test_the_paper_has_fourteen_settings():
  assert len(masking.OF_THE_PAPER) == 14 and len(masking.NAMES) == 15


def test_probes_compose_with_knockouts_and_with_sweeps(policy):
  stack = policy.description.stack
  found = building.expand(
    ["target_black", "gen_no_image+arm_mosaic+guidance=1.50"], stack, ["all", 1]
  )
  assert [it.label for it in found[2:]] == [
    f"gen_no_image+arm_mosaic+guidance=1.50@{layer}w1" for layer in range(3)
  ]
  same = building.parse("guidance=1.5+arm_mosaic+gen_no_image@2w1", stack)
  digests = [it.digest for it in found]
  assert len(set(digests)) == 5 and same.digest == digests[-1]
  plain = building.parse("gen_no_image@2w1", stack)
  assert same.knockout.digest() == plain.digest != same.digest


@pytest.mark.parametrize(
  ("label", "message"),
  [
    ("target_blak", "Did you mean 'target_black'"),
    ("target_black@3", "acts in no layer"),
    ("gen_no_image@1+target_black@2", "acts in no layer"),
    ("target_black+arm_black", "has both"),
    ("guidance=nan", "a weight such as"),
    ("guidance", "a weight such as"),
    ("guidance=2+vision_only", "no instruction to follow"),
    ("edit=", "an edit's id"),
  ],
)
def test_bad_labels(label, message):
  with pytest.raises(errors.UserError, match=message):
    labels_lib.check([label])


def test_hiding_the_target_lowers_success_on_the_device_and_the_host(tmp_path):
  policy, suite = models.load(), envs.load("tabletop_goal")
  on_host = models.load()
  on_host.description = dataclasses.replace(
    policy.description, direct_image_size=None
  )
  seen = []
  for name, model, trials in [("device", policy, 3), ("host", on_host, 1)]:
    results = sweep.run(
      *(model, suite),
      conditions=["baseline", "target_black"],
      trials=trials,
      output_dir=tmp_path / name,
      report=False,
    )
    usual, hidden = results.summary["rate"]
    assert hidden < usual - 0.5
    digest = store.read(results.folder).manifest.conditions["target_black"]
    key = store.Key(digest, suite.name, 0, 0)
    seen.append(artifacts.stills(results.folder, key)[0])
  np.testing.assert_array_equal(*seen)
  world = suite.open([0], physics="mujoco", slots=1)
  world.reset(0, 0, 0)
  masks = np.concatenate(
    world.observe([0], ["main", "wrist"], masks=True).masks[0]
  )
  target = np.isin(world.instances, ["cube_1", "plate"])[masks]
  assert target[:64].any() and target[64:].any()
  assert seen[0][target].mean() < 10 and seen[0][~target].mean() > 80


def test_a_target_that_resolves_to_nothing_is_refused(policy, tmp_path):
  suite = envs.load("tabletop_goal")
  for names in [(), ("teapot",)]:
    brief = dataclasses.replace(suite.brief(0), targets=names)
    with pytest.raises(errors.UserError, match="resolves to nothing"):
      env.targets(suite, 0, brief)
  with pytest.raises(errors.UserError, match="only be used for knockouts"):
    sweep.run(
      policy,
      toy.Suite(),
      conditions=["arm_black"],
      trials=1,
      output_dir=tmp_path,
    )
