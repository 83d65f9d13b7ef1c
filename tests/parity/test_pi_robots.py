"""π0.5 and π0 on other robots, from raw images, against lerobot's outputs."""

import numpy as np
import pytest

from tests.parity import reference
import vlatrace_jax as vt
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens

PREFIX, ACTIONS = 2e-4, 1e-3
CASES = [
  *reference.cases("models/pi05_so101*/case_*.npz"),
  *reference.cases("models/pi0_aloha*/case_*.npz"),
]


def frame_of(stored, field="instruction"):
  images = {
    name.removeprefix("image."): stored[name]
    for name in stored
    if name.startswith("image.")
  }
  return vt.Frame(str(stored[field]), images, stored["state"])


@pytest.fixture(scope="module")
def load():
  loaded = {}  # Cases of one folder share their compiled program.

  def load(folder):
    if folder not in loaded:
      loaded[folder] = vt.models.load(folder / "checkpoint", dtype="float32")
    return loaded[folder]

  return load


@pytest.mark.parametrize("file", CASES)
def test_the_prefix_and_the_actions(load, file):
  stored, policy = np.load(file, allow_pickle=False), load(file.parent)
  out = vt.run(
    policy,
    [frame_of(stored)],
    noise=stored["noise"][None],
    capture=["prefix.resid_post"],
  )
  ours = out.activations["prefix.resid_post"][0]
  reference.assert_close(
    ours[:, out.roles[0] != tokens.Role.PADDING],
    stored["prefix_states"][:, stored["prefix_mask"]],
    PREFIX,
  )
  scaling = policy.statistics.actions
  scale = (scaling.high - scaling.low) / 2
  reference.assert_close(
    out.actions[0] / scale, stored["actions"] / scale, ACTIONS
  )


@pytest.mark.parametrize("file", CASES)
def test_tokens_from_either_kind_of_file(load, file):
  stored, folder = np.load(file, allow_pickle=False), file.parent
  policies = [load(folder)] + [
    vt.models.load(folder / "checkpoint", tokenizer=model)
    for model in folder.glob("*tokenizer.model")
  ]
  expected = {"instruction": stored["token_ids"][stored["token_mask"]]}
  if "long_instruction" in stored:
    expected["long_instruction"] = stored["long_token_ids"]
  for field, ids in expected.items():
    frame, roles = frame_of(stored, field), []
    for policy in policies:
      images = policy_lib.images_of(frame, policy.description)
      inputs = policy.prepare(frame.instruction, images, frame.state)
      is_real = inputs.text_roles != tokens.Role.PADDING
      np.testing.assert_array_equal(inputs.token_ids[is_real], ids)
      roles.append(inputs.text_roles.tolist())
    assert roles == roles[:1] * len(roles)
