"""What is special to SmolVLA: its layers' kinds, its prompt and its files."""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

from tests import families
import vlatrace_jax as vt
from vlatrace_jax import attention
from vlatrace_jax import errors
from vlatrace_jax import layouts
from vlatrace_jax.models import opening

FIXTURES = pathlib.Path(__file__).parent / "fixtures/smolvla"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
  return families.write_smolvla(tmp_path_factory.mktemp("smolvla"))


@pytest.fixture
def folder(written, tmp_path):
  return shutil.copytree(written, tmp_path / "checkpoint")


def edit_json(file, **changes):
  file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_action_with_no_key_left_reads_nothing(written):
  policy = vt.models.load(written)
  out = vt.run(
    policy,
    [families.query(policy).frame],
    "gen_no_image+gen_no_text+action:proprio+action:action",
    capture=["action.attention", "action.head_out"],
  )
  weights, mixed = (
    out.activations[f"action.{name}"][0, 0]  # The first frame and step.
    for name in ("attention", "head_out")
  )
  own = weights[0][..., -weights.shape[2] :]
  np.testing.assert_array_equal(own, np.broadcast_to(np.eye(4), own.shape))
  assert not weights[1].any() and not mixed[1].any()
  assert np.isfinite(out.actions).all()


def test_an_empty_row_has_finite_gradients():
  query = np.ones((2, 1, 4), np.float32)
  key = np.arange(12, dtype=np.float32).reshape(3, 1, 4)
  shares = np.array([[[0, 1, 0], [0.5, 0, 1]]], np.float32)

  def total(query, shares):
    present = np.array([True, False, False])
    return attention.attend_among(query, key, key, shares, present)[0].sum()

  value, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(query, shares)
  assert value == key[0].sum()
  assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_markers_and_the_state_are_named_around_the_prompt():
  policy = vt.models.load(FIXTURES / "markers/checkpoint")
  images = np.zeros((3, 8, 8, 3), np.uint8)
  inputs = policy.prepare("cube", images, np.zeros(5))
  roles = policy.encoder_roles(inputs)
  names = layouts.token_names(policy, inputs, roles)
  assert (names[0], names[-1]) == ("<soft_prompt 0>", "<proprio 0>")
  assert "".join(names[np.isin(roles, [*vt.tokens.TEXT])]) == "cube\\n"


def test_a_long_prompt_is_cut_with_one_warning(folder, caplog):
  edit_json(folder / "config.json", tokenizer_max_length=4)
  text = "put the bowl on the plate"

  def words():
    policy = vt.models.load(folder)
    policy.tokenize(text)
    return policy.token_strings(policy.tokenize(text)[0])

  assert words() == ["on", "the", "plate", "\\n"]
  assert caplog.text.count("reads only the last 4") == 1
  (folder / "vlm/tokenizer_config.json").write_text("{}")
  assert words() == ["put", "the", "bowl", "on"]


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"adapt_to_pi_aloha": True}, "sets adapt_to_pi_aloha"),
    ({"rtc_config": {"enabled": True}}, "sets rtc_config"),
    ({"resize_imgs_with_padding": None}, "Only a square"),
    ({"resize_imgs_with_padding": [32, 16]}, "Only a square"),
    ({"resize_imgs_with_padding": [20, 20]}, "a multiple of 8"),
    ({"num_vlm_layers": 2}, "layers.2.* which we would ignore"),
    ({"num_expert_layers": 2}, "does not divide"),
    ({"attention_mode": "self_attn"}, "layers.1.self_attn.k_proj"),
    ({"n_action_steps": 5}, "replan_steps"),
    ({"min_period": 0}, "must be positive"),
    ({"vlm_model_name": "/nowhere/vlm"}, "config.json as vlm_config"),
  ],
)
def test_a_config_that_would_run_wrongly_is_refused(folder, changes, message):
  edit_json(folder / "config.json", **changes)
  with pytest.raises(errors.UserError, match=message):
    vt.models.load(folder)


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"hidden_act": "gelu"}, "hidden_act"),
    ({"hidden_size": 9}, "own backbone"),
  ],
)
def test_another_backbones_config_is_refused(folder, change, message):
  file = folder / "vlm/config.json"
  text = json.loads(file.read_text())["text_config"]
  edit_json(file, text_config=text | change)
  with pytest.raises(errors.UserError, match=message):
    vt.models.load(folder)


def test_the_backbones_files_can_be_named(written, folder):
  shutil.rmtree(folder / "vlm")
  moved = vt.models.load(
    folder,
    vlm_config=written / "vlm/config.json",
    tokenizer=written / "vlm/tokenizer.json",
  )
  usual = vt.models.load(written).description.settings
  assert moved.description.settings == usual


@pytest.mark.parametrize(
  "changes", [{"num_steps": 3}, {"resize_imgs_with_padding": [8, 8]}]
)
def test_an_edit_of_the_config_shows_in_the_settings(written, folder, changes):
  edit_json(folder / "config.json", **changes)
  first, second = (vt.models.load(at).description for at in (written, folder))
  assert first.settings != second.settings


def test_a_frozen_backbone_does_not_share_smolvlms_banks(written, tmp_path):
  plain = shutil.copytree(written / "vlm", tmp_path / "plain")
  for file in written.glob("model*"):
    shutil.copy(file, plain)
  first, second = (
    opening.open_policy(at, {}, encode_only=True) for at in (plain, written)
  )
  for ours, theirs in zip(
    jax.tree.leaves(first.weights), jax.tree.leaves(second.weights), strict=True
  ):
    np.testing.assert_array_equal(ours, theirs)
  assert first.digest != second.digest
