"""π0.5 against lerobot's own outputs."""

import jax
import numpy as np
import pytest

from tests.parity import reference
from tests.parity import test_pi05_openpi as openpi
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import torch_weights

assert_close = reference.assert_close
FOLDER = "models/pi05_lerobot*"


def load(folder, name="checkpoint"):
  return models.load(
    folder / name,
    norm_stats=folder / "checkpoint",
    tokenizer=next(folder.glob("*tokenizer.model"), None),
    dtype="float32",
  )


@pytest.mark.parametrize("file", reference.cases(f"{FOLDER}/case_*.npz"))
def test_inputs_every_layer_the_attention_and_the_actions(file):
  stored, policy = np.load(file, allow_pickle=False), load(file.parent)
  turned = stored["images_raw"][:, ::-1, ::-1]
  inputs = policy.prepare(str(stored["prompt"]), turned, stored["state"])
  assert_close(
    network.pixels(inputs.images)[:, ::8, ::8].transpose(0, 3, 1, 2),
    stored["pixel_values_sub"][stored["image_mask"]],
    1e-4,
  )
  np.testing.assert_array_equal(
    inputs.token_ids[inputs.text_roles != tokens.Role.PADDING],
    stored["token_ids"][stored["token_mask"]],
  )
  actions, prefix, expert = jax.device_get(
    openpi.forward(
      *(policy, policy.weights, inputs, stored["noise"]),
      *(knockout.none(policy.description.stack), None),
      policy_lib.Taps(hidden=True, attention=True),
    )
  )
  ours = np.flatnonzero(policy.roles(inputs) != tokens.Role.PADDING)
  theirs = np.concatenate(
    [stored[f"idx_{it}"] for it in ("image", "text", "action")]
  )
  probe = ours[np.searchsorted(theirs, stored["idx_probe"])]
  seen = expert["attention"][..., ours]
  for mine, name in [
    (prefix["hidden"][:, probe], "hidden_probe"),
    (prefix["final"][probe], "final_probe"),
    (expert["hidden"][0], "action_hidden_first_step"),
    (expert["final"], "action_final"),
  ]:
    reference.assert_states(mine, stored[name], openpi.HIDDEN, stored)
  first, mean = stored["attn_action_first_step"], stored["attn_action_mean"]
  assert_close(seen[0], first[..., theirs], openpi.ATTENTION)
  assert_close(seen.mean(axis=2), mean[..., theirs], openpi.ATTENTION)
  text = tokens.TEXT | {tokens.Role.PROPRIO}
  reference.check_pooled(policy, inputs, stored, openpi.HIDDEN, text)
  assert_close(actions[:, :7], stored["actions_normalized"], openpi.ACTIONS)
  assert_close(
    policy.to_env(actions, stored["state"]), stored["actions"], openpi.ACTIONS
  )


@pytest.mark.parametrize("other", reference.cases(f"{FOLDER}/checkpoint_*"))
def test_another_spelling_gives_the_same_weights(other):
  first, second = load(other.parent), load(other.parent, other.name)
  jax.tree.map(np.testing.assert_array_equal, first.weights, second.weights)


@pytest.mark.parametrize(
  "file", reference.cases(f"{FOLDER}/full_size_manifest.json")
)
def test_full_size_tensors(file):
  stored = torch_weights.canonical(reference.listed(file)["model"])
  config = torch_weights.config_of(stored, acts=True)
  assert config == network.FULL_SIZE
  reference.check_accepts_exactly(torch_weights.layout_of(config), stored)
