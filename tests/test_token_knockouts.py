"""Knockouts of an object or a word, or after the softmax, and controls."""

import numpy as np
import pytest

from tests import cases
from tests import families
import vlatrace_jax as vt
from vlatrace_jax import open_loop
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.report import page
from vlatrace_jax.runtime import querying

Role, UserError = vt.tokens.Role, vt.errors.UserError

SITE = "action.attention"
TEXT = "put the bowl on the plate"
INSTANCES = ("background", "gripper", "bowl_1", "plate_1")


def frame_of(text=TEXT):
  images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), "u1")
  return vt.Frame.from_stacked(
    text, ("main", "wrist"), images, np.linspace(0, 1, 8)
  )


def scene_of(seed=(0, 0, 0, 0, 0)):
  """The bowl is in the top left of the main image, and the plate beside it."""
  masks = np.zeros((2, 32, 32), np.uint8)
  masks[0, 2:10, 3:12], masks[0, 2:10, 20:29], masks[1, 24:] = 2, 3, 1
  return base.Scene(seed, INSTANCES, targets=("bowl_1",), masks=masks)


def parse(policy, label):
  resources = base.Resources(policies={"any": policy})
  return building.parse(label, policy.description.stack, resources)


def run_in_scene(policy, label, seed=(0, 0, 0, 0, 0)):
  actor, _ = open_loop.prepare(
    policy, [frame_of()], "baseline", noise=None, seed=0
  )
  query = querying.Query(
    frame_of(), parse(policy, label), np.uint32(seed), scene_of()
  )
  return open_loop.answer(actor, [query], [SITE])


def blocked_keys(out, usual, layer=0):
  """Returns the keys that have lost all attention in a layer."""

  def total(output):
    weights = output.activations[SITE][0]
    return weights[..., layer, :, :, :].reshape(-1, weights.shape[-1]).sum(0)

  return np.flatnonzero((total(out) == 0) & (total(usual) > 0))


@pytest.fixture(scope="module")
def usual(policy):
  return run_in_scene(policy, "baseline")


@pytest.mark.parametrize(
  ("name", "patches"),
  [
    ("target", ["<main_image 0>"]),
    ("distractor", ["<main_image 1>"]),
    ("plate_1", ["<main_image 1>"]),
    ("gripper", ["<wrist_image 2>", "<wrist_image 3>"]),
  ],
)
def test_an_objects_patches_are_blocked(policy, usual, name, patches):
  out = run_in_scene(policy, f"action:object={name}@0")
  assert out.tokens[0, blocked_keys(out, usual)].tolist() == patches
  assert not len(blocked_keys(out, usual, layer=1))
  np.testing.assert_allclose(out.activations[SITE].sum(-1), 1, atol=1e-5)


def test_the_control_blocks_as_many_other_patches_for_a_whole_episode(
  policy, usual
):
  def blocked(trial, call):
    out = run_in_scene(
      policy, "control+action:object=target", (0, 0, 0, trial, call)
    )
    return tuple(out.tokens[0, blocked_keys(out, usual)].tolist())

  by_trial = [blocked(trial, call=0) for trial in range(12)]
  assert set(by_trial) == {(f"<main_image {patch}>",) for patch in (1, 2, 3)}
  assert [blocked(trial, call=5) for trial in range(12)] == by_trial


def test_a_word_is_blocked_wherever_it_occurs(policy, usual):
  out = run_in_scene(policy, "action:word=The")
  words = "".join(out.tokens[0, blocked_keys(out, usual)]).replace("▁", " ")
  assert words.replace(" ", "") == "thethe"
  control = run_in_scene(policy, "control+action:word=the")
  others = blocked_keys(control, usual)
  assert len(others) == len(blocked_keys(out, usual))
  assert set(others).isdisjoint(blocked_keys(out, usual))
  assert (control.roles[0, others] == Role.INSTRUCTION).all()


@pytest.mark.parametrize(
  "family",
  [
    "pi05",
    "openvla",
    *(
      cases.lengthy(name)
      for name in families.WRITERS
      if name not in ("pi05", "openvla")
    ),
  ],
)
def test_all_the_words_are_the_whole_instruction(family, policy, tmp_path):
  if family != "pi05":
    policy = vt.models.load(families.WRITERS[family](tmp_path))
  every_word = TEXT.replace(" ", "_")
  by_words, by_role, usual = (
    vt.run(policy, [frame_of()], label, capture=[SITE]).activations[SITE]
    for label in (f"action:word={every_word}@1", "action:instruction@1", [])
  )
  np.testing.assert_allclose(by_words, by_role, atol=1e-5)
  assert np.abs(by_role - usual).max() > 1e-3


def test_without_renormalizing_the_other_weights_stay(policy, usual):
  out = run_in_scene(policy, "gen_no_image:renormalize=no@0")
  is_image = np.isin(out.key_roles[0], list(vt.tokens.IMAGE))
  # At the first step and layer, nothing else has changed yet.
  found, before = (
    out.activations[SITE][0, 0, 0],
    usual.activations[SITE][0, 0, 0],
  )
  np.testing.assert_allclose(found, before * ~is_image, atol=1e-6)
  assert np.abs(out.actions - usual.actions).max() > 1e-4


def test_both_directions_of_the_prefill_keep_their_weights(policy):
  site = "prefix.attention"
  before, zeroed, renormalized = (
    vt.run(policy, [frame_of()], label, capture=[site]).activations[site][0, 0]
    for label in ("baseline", "prefill:renormalize=no", "prefill")
  )
  np.testing.assert_allclose(zeroed, before * (renormalized > 0), atol=1e-6)


def test_a_masks_control_has_its_shape_elsewhere(policy):
  white = vt.Frame.from_stacked(
    TEXT, ("main", "wrist"), np.full((2, 32, 32, 3), 255, "u1"), None
  )
  rng, control = np.random.default_rng(0), parse(policy, "control+target_black")
  corners = set()
  for trial in range(20):
    masks = np.zeros((2, 32, 32), np.uint8)
    top, left = rng.integers(0, 24, 2)
    masks[0, top : top + 8, left : left + 8] = 2 * (rng.random((8, 8)) < 0.7)
    scene = scene_of((0, 0, 0, trial, 0))._replace(masks=masks)
    shown = control.show(white, scene)
    own, moved = (
      np.argwhere(masks[0]),
      np.argwhere(shown.images["main"][..., 0] == 0),
    )
    np.testing.assert_array_equal(moved - moved[0], own - own[0])
    assert not masks[0][tuple(moved.T)].any()
    assert shown.images["wrist"].all()
    later = control.show(white, scene._replace(seed=(0, 0, 0, trial, 7)))
    np.testing.assert_array_equal(later.images["main"], shown.images["main"])
    corners.add(tuple(moved[0]))
  assert len(corners) > 15


def test_a_mask_can_name_any_object(policy):
  shown = parse(policy, "mask=plate_1").show(frame_of(), scene_of())
  changed = (shown.images["main"] != frame_of().images["main"]).any(axis=-1)
  np.testing.assert_array_equal(changed, scene_of().masks[0] == 3)
  assert (
    parse(policy, "mask=target").digest == parse(policy, "target_black").digest
  )


def test_a_steerings_control_is_as_long_in_another_direction(policy):
  site = "prefix.resid_pre"
  vector = np.linspace(-1, 2, policy.description.widths[site])
  steer = vt.steer(site, vector, strength=3, layers=[0])
  usual, control = (
    vt.run(policy, [frame_of()] * 2, spec, capture=[site]).activations[site]
    for spec in ("baseline", ["control", steer])
  )
  added = (control - usual)[:, 0, 0]
  lengths = np.linalg.norm(added, axis=1)
  np.testing.assert_allclose(lengths, 3 * np.linalg.norm(vector), rtol=1e-4)
  directions = np.stack(
    [*(added / lengths[:, None]), vector / np.linalg.norm(vector)]
  )
  assert np.abs(np.triu(directions @ directions.T, 1)).max() < 0.9


def test_no_two_of_these_share_a_digest(policy):
  labels = [
    "gen_no_image",
    "gen_no_image:renormalize=no",
    "action:object=target",
    "action:object=target@1",
    "action:object=target:renormalize=no",
    "action:object=distractor",
    "text:object=target",
    "action:word=target",
    "control+action:object=target",
    "target_black",
    "control+target_black",
    "control+target_mosaic",
  ]
  assert len({parse(policy, label).digest for label in labels}) == len(labels)


@pytest.mark.parametrize(
  ("label", "message"),
  [
    ("action:word=mug", "'mug' is not in the instruction 'put the bowl"),
    ("action:object=target", "needs instance masks"),
    ("control+gen_no_image", "nothing has a matched control"),
    ("control+background_black", "nothing has a matched control"),
    ("mask=bowl:fill=blak", "Did you mean 'black'"),
    ("image:word=bowl@denoise1", "prefix is computed once"),
    ("baseline:renormalize=no", "Unknown condition"),
  ],
)
def test_bad_labels(policy, label, message):
  with pytest.raises(UserError, match=message):
    vt.run(policy, [frame_of()], label)


def test_an_object_that_a_task_lacks_is_refused_before_the_sweep(tmp_path):
  with pytest.raises(UserError, match="tabletop_goal task 0 has no teapot"):
    vt.sweep.run(
      vt.models.load(),
      vt.envs.load("tabletop_goal"),
      conditions=["action:object=teapot"],
      output_dir=tmp_path,
    )


@pytest.mark.slow
def test_a_sweep_tests_each_intervention_against_its_control(
  tmp_path, monkeypatch
):
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])
  results = vt.sweep.run(
    vt.models.load(),
    vt.envs.load("tabletop_goal"),
    conditions=[
      "baseline",
      "target_background",
      "gripper_black",
      "gen_no_text",
    ],
    controls=True,
    trials=4,
    output_dir=tmp_path,
  )
  table = results.tables["matched_controls"].set_index("condition")
  successes = results.summary.set_index("condition")["successes"]
  assert list(table.index) == ["target_background", "gripper_black"]
  for label, row in table.iterrows():
    assert row["successes"] == successes[label]
    assert row["control_successes"] == successes[f"control+{label}"]
  assert table["decided"].tolist() == [True, False]
  changes = results.tables["image_changes"].set_index("condition")
  # The gripper is nearly black already.
  levels = changes["mean_change"]
  assert levels["gripper_black"] < levels["control+gripper_black"] / 2
  assert "baseline" not in changes.index and (changes["episodes"] == 5).all()
  assert any("1 clearly did more harm" in text for text in results.findings)
