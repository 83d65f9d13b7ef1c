"""OFT with FiLM. tests/parity/test_openvla.py compares it with the original."""

import pathlib
import shutil

import numpy as np
import pytest

from tests import small_tokenizers
from tests import torch_files
import vlatrace_jax as vt
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import building
from vlatrace_jax.models.checkpoints import torch_zip

CHECKPOINT = pathlib.Path(__file__).parent / "fixtures/oft_film/checkpoint"
TOWERS = "vision_backbone--1_checkpoint.pt"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
  return small_tokenizers.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def with_film(tokenizer):
  return vt.models.load(CHECKPOINT, tokenizer=tokenizer, action_horizon=2)


def test_only_no_film_closes_the_last_path_from_the_instruction(with_film):
  rng, cameras = np.random.default_rng(0), with_film.description.cameras
  images = {
    name: rng.integers(0, 256, (28, 28, 3), np.uint8) for name in cameras
  }
  frames = [
    vt.Frame(text, images=images, state=np.zeros(14))
    for text in ("open the drawer", "close the drawer")
  ]
  lengths = [
    (with_film.tokenize(one.instruction)[1] > 0).sum() for one in frames
  ]
  assert lengths[0] == lengths[1]  # Or positions would tell them apart.
  readers = ("image", "structure", "proprio", "action")
  unread = "+".join(f"{reader}:instruction" for reader in readers)

  def apart(label):
    first, second = vt.run(with_film, frames, label).actions
    return np.abs(first - second).max()

  assert apart(unread) > 1e-2 and apart("no_film") > 1e-3
  assert apart(f"{unread}+no_film") == 0


def test_each_wrist_is_knocked_out_alone(with_film):
  stack = with_film.description.stack
  first, second = (
    building.parse(f"action:{camera}", stack).knockout.blocked
    for camera in ("wrist", "second_wrist")
  )
  assert first.any() and second.any() and not (first & second).any()


def test_results_say_that_knockouts_do_not_reach_film(with_film, policy):
  (note,) = policy_lib.notes_in(with_film.description.origins)
  assert "no attention knockout reaches" in note and "no_film" in note
  assert not policy_lib.notes_in(policy.description.origins)
  with pytest.raises(errors.UserError, match="this model has none"):
    building.parse("no_film", policy.description.stack)


def test_two_arms_are_scaled_by_their_extremes_unless_a_folder_is_older(
  with_film,
):
  def largest(policy):
    return policy.for_suite("mine").unnormalize(np.ones(14))[0]

  settings = dict(with_film.description.settings)
  assert largest(with_film.resuming(settings)) == pytest.approx(2)
  del settings["action_bounds"]
  older = with_film.resuming(settings)
  assert largest(older) == pytest.approx(0.5)
  assert "stays quantiles" in policy_lib.notes_in(older.description.origins)[0]
  served = with_film.for_suite("robotwin").resuming(settings)
  assert served.unnormalize(np.ones(14))[0] == pytest.approx(2)
  assert served.description.settings == settings


@pytest.mark.parametrize(
  ("lost", "message"),
  [
    ("0.block.attn.qkv.lora_B", "not a pair"),
    (".scale.", "no weights of FiLM"),
    ("1.shift.bias", "lacks"),
  ],
)
def test_a_damaged_side_file_is_refused(lost, message, tokenizer, tmp_path):
  folder = shutil.copytree(CHECKPOINT, tmp_path / "copy")
  kept = {
    name: tensor.read()
    for name, tensor in torch_zip.in_file(CHECKPOINT / TOWERS).items()
    if lost not in name
  }
  torch_files.save(kept, folder / TOWERS)
  with pytest.raises(errors.UserError, match=message):
    vt.models.load(folder, tokenizer=tokenizer)
