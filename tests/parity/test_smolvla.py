"""SmolVLA against lerobot's outputs, from raw images to the robot's units."""

import functools
import json
import pathlib

import jax
import numpy as np
import pytest

from tests.parity import reference
import vlatrace_jax as vt
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import building
from vlatrace_jax.models.smolvla import sizes
from vlatrace_jax.models.smolvla import stored as stored_lib
from vlatrace_jax.models.smolvla import synthetic

assert_close = reference.assert_close
FOLDER = "models/smolvla_*"
STATES, ATTENTION, ACTIONS = 2e-4, 1e-4, 1e-3

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures/smolvla"
OWN_CASES = {
  file.parent.name: pytest.param(file, id=file.parent.name)
  for file in sorted(FIXTURES.glob("*/case_0.npz"))
}
GIVEN_CASES = reference.cases(f"{FOLDER}/case_*.npz")


@functools.lru_cache(maxsize=1)
def load(folder):
  """Returns a policy, and one program for it under any knockout."""
  policy = vt.models.load(folder / "checkpoint", dtype="float32")

  @jax.jit
  def forward(weights, inputs, noise, knockout):
    hooks = sites.Hooks(knockout, taps=sites.Taps(hidden=True, attention=True))
    context, prefix = policy_lib.encode(policy, weights, inputs, hooks)
    return prefix, *policy_lib.decode(policy, weights, context, noise, hooks)

  return policy, forward


def frame_of(stored):
  images = {
    name.removeprefix("image."): stored[name]
    for name in stored
    if name.startswith("image.")
  }
  return vt.Frame(str(stored["instruction"]), images, stored["state"])


def real_ids(token_ids, roles):
  return token_ids[roles != tokens.Role.PADDING]


@pytest.mark.parametrize("file", [*GIVEN_CASES, *OWN_CASES.values()])
def test_tokens_every_layer_the_actions_and_knockouts(file):
  stored, (policy, forward) = np.load(file), load(file.parent)
  described, frame = policy.description, frame_of(stored)
  images = policy_lib.images_of(frame, described)
  inputs = policy.prepare(frame.instruction, images, frame.state)
  np.testing.assert_array_equal(
    real_ids(inputs.token_ids, inputs.text_roles),
    stored["token_ids"][stored["token_mask"]],
  )
  if "long_instruction" in stored:
    cut = real_ids(*policy.tokenize(str(stored["long_instruction"])))
    np.testing.assert_array_equal(cut, stored["long_token_ids"])
  state = inputs.state[: len(frame.state)]
  assert_close(state, stored["normalized_state"], 1e-5)

  def run(label):
    knockout = building.parse(label, described.stack).knockout
    prefix, actions, expert = jax.device_get(
      forward(policy.weights, inputs, stored["noise"], knockout)
    )
    return prefix, actions[:, : described.action_values], expert

  prefix, actions, expert = run("baseline")
  real = policy.roles(inputs) != tokens.Role.PADDING
  ours = prefix["hidden"][:, real[: -len(actions)]]
  theirs = np.concatenate(
    [stored["prefix_embeddings"][None], stored["prefix_states"]]
  )[:, stored["prefix_mask"]]
  reference.assert_states(ours, theirs, STATES, stored)
  assert_close(expert["velocity"][0], stored["first_velocity"], ACTIONS)
  assert_close(actions, stored["normalized_actions"], ACTIONS)
  if "attn_action_first_step" in stored:
    attention = expert["attention"][0][..., real]
    assert_close(attention, stored["attn_action_first_step"], ATTENTION)

  knocked_out = [name for name in stored if name.startswith("ko.")]
  assert knocked_out or file.parents[1] != FIXTURES
  for name in knocked_out:
    label = name.split(".")[1].replace("LAST_CAMERA", described.cameras[-1])
    assert_close(run(label)[1], stored[name], ACTIONS)


@pytest.mark.parametrize("file", [*GIVEN_CASES, OWN_CASES["usual"]])
def test_run_gives_the_actions_in_the_robots_units(file):
  stored, (policy, _) = np.load(file), load(file.parent)
  out = vt.run(policy, [frame_of(stored)], noise=stored["noise"][None])
  zeros = np.zeros_like(stored["noise"])
  low, high = (policy.to_env(zeros + end, stored["state"]) for end in (0, 1))
  unit = np.maximum(high - low, 1e-6)  # A joint may never have moved.
  assert_close(out.actions[0] / unit, stored["actions"] / unit, ACTIONS)


@pytest.mark.parametrize(
  "file", reference.cases(f"{FOLDER}/full_size_manifest.json")
)
def test_full_size_tensors(file, tmp_path):
  # What SmolVLM2-500M's config says that no shape does.
  text = {"num_attention_heads": 15, "rms_norm_eps": 1e-5, "rope_theta": 1e5}
  vlm = {"text_config": text, "vision_config": {"num_attention_heads": 12}}
  (tmp_path / "config.json").write_text(json.dumps(vlm))
  stored = stored_lib.canonical(reference.listed(file)["model"])
  settings = sizes.LEROBOT_DEFAULTS
  encoder = sizes.of_backbone(
    stored, sizes.BackboneSettings.read(tmp_path / "config.json"), settings
  )
  config = sizes.of_smolvla(stored, encoder, settings)
  assert config == synthetic.FULL_SIZE
  reference.check_accepts_exactly(stored_lib.layout_of(config), stored)
