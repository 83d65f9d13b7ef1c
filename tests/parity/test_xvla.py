"""X-VLA against lerobot's own outputs."""

import functools

import jax
import numpy as np
import pytest
from scipy.spatial import transform

from tests import small_tokenizers
from tests.parity import reference
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import building
from vlatrace_jax.models.xvla import policy as xvla_policy
from vlatrace_jax.models.xvla import stored as stored_lib
from vlatrace_jax.models.xvla import synthetic

Role = tokens.Role
assert_close = reference.assert_close

HIDDEN = ATTENTION = 1e-4
ACTIONS = 1e-3
FOLDER = "models/xvla_lerobot*"


@functools.cache
def load(folder, tokenizer, domain_id):
  return models.load(
    folder, tokenizer=tokenizer, domain_id=domain_id, dtype="float32"
  )


@functools.partial(jax.jit, static_argnames="policy")
def forward(policy, weights, inputs, noise, removed, in_encoder, in_actor):
  taps = policy_lib.Taps(hidden=True, attention=True)
  context, encoder = policy.encode(
    weights, inputs, removed, blocked_tokens=in_encoder, taps=taps
  )
  actions, actor = policy.decode(
    weights, context, noise, removed, blocked_tokens=in_actor, taps=taps
  )
  return actions, encoder, actor


class Case:
  def __init__(self, file, tokenizer):
    self.own_tokenizer = next(file.parent.glob("*/tokenizer.json"), None)
    self.stored = stored = np.load(file, allow_pickle=False)
    self.policy = load(
      file.parent / "checkpoint",
      self.own_tokenizer or tokenizer,
      int(stored["domain_id"]),
    )
    self.stack = self.policy.description.stack
    hand = stored["eef_mat"] @ xvla_policy.HAND_TO_SITE.T
    turn = transform.Rotation.from_matrix(hand).as_rotvec()
    prepared = self.policy.prepare(
      "",  # The recording has ids of its own.
      stored["images_raw"][:, ::-1, ::-1],
      np.concatenate([stored["eef_pos"], turn, np.zeros(2)]),
    )
    roles = np.where(stored["token_mask"], Role.INSTRUCTION, Role.PADDING)
    roles[[0, stored["token_mask"].sum() - 1]] = Role.BOS, Role.NEWLINE
    assert prepared.token_ids.shape == roles.shape
    self.inputs = prepared._replace(
      token_ids=stored["token_ids"], text_roles=roles
    )

  def run(self, removed=None, in_encoder=None, in_actor=None):
    return jax.device_get(
      forward(
        *(self.policy, self.policy.weights, self.inputs, self.stored["noise"]),
        *(removed or knockout.none(self.stack), in_encoder, in_actor),
      )
    )

  def knockouts(self):
    if not len(self.stored.get("ko_names", ())):
      pytest.skip(f"{reference.ABSENT} knockouts for this case")
    fields = ("blocked_encoder", "blocked", "actions")
    return {
      name: [self.stored[f"ko.{name}.{field}"] for field in fields]
      for name in self.stored["ko_names"].tolist()
    }


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
  return small_tokenizers.bart(tmp_path_factory.mktemp("bart"), size=260)


@pytest.fixture(scope="module", params=reference.cases(f"{FOLDER}/case_*.npz"))
def case(request, tokenizer):
  return Case(request.param, tokenizer)


def test_pooled_views(case):
  reference.check_pooled(case.policy, case.inputs, case.stored, HIDDEN)


def test_pictures_and_the_state(case):
  assert_close(
    case.inputs.images[:, ::8, ::8].transpose(0, 3, 1, 2),
    case.stored["pixel_values_sub"][case.stored["image_mask"]],
    1e-4,
  )
  assert_close(case.inputs.state, case.stored["state"], 1e-6)


def test_tokens_with_the_recorded_tokenizer(case):
  if case.own_tokenizer is None:
    pytest.skip(f"{reference.ABSENT} tokenizer for this case")
  stored = case.stored
  ours = case.policy.prepare(
    str(stored["prompt"]), stored["images_raw"], np.zeros(8)
  )
  np.testing.assert_array_equal(ours.token_ids, stored["token_ids"])


def test_every_layer_of_both_stacks_and_the_actions(case):
  (actions, encoder, actor), stored = case.run(), case.stored
  first = actor["hidden"][0]
  words = stored["policy_idx_text"][stored["token_mask"]]
  for ours, name in [
    (encoder["views"], "image_features"),
    (encoder["hidden"][:, stored["idx_probe"]], "hidden_probe"),
    (encoder["hidden"][:, stored["idx_image"]].mean(1), "hidden_image_mean"),
    (encoder["hidden"][:, stored["idx_text"]].mean(1), "hidden_text_mean"),
    (encoder["final"][stored["idx_probe"]], "final_probe"),
    (first[:, stored["policy_idx_action"]], "action_hidden_first_step"),
    (first[:, stored["policy_idx_image"]].mean(1), "policy_hidden_image_mean"),
    (first[:, words].mean(1), "policy_hidden_text_mean"),
  ]:
    reference.assert_states(ours, stored[name], HIDDEN, stored)
  assert_close(
    actor["attention"][0], stored["attn_action_first_step"], ATTENTION
  )
  assert_close(
    actor["attention"][-1], stored["attn_action_last_step"], ATTENTION
  )
  assert_close(actor["prediction"], stored["step_predictions"], ACTIONS)
  assert_close(actions, stored["actions"], ACTIONS)

  # An axis-angle has two spellings, and the controller takes either.
  ours, theirs = case.policy.to_env(actions, None), stored["actions_env"]
  assert_close(ours[:, [0, 1, 2, 6]], theirs[:, [0, 1, 2, 6]], ACTIONS)
  assert_close(
    *(
      transform.Rotation.from_rotvec(it[:, 3:6]).as_matrix()
      for it in (ours, theirs)
    ),
    ACTIONS,
  )


def test_every_knockout_as_token_masks(case):
  for in_encoder, in_actor, actions in case.knockouts().values():
    assert_close(case.run(None, in_encoder, in_actor)[0], actions, ACTIONS)


def test_named_knockouts_are_the_stored_masks_and_act_alike(case):
  named = {
    name: it
    for name, it in case.knockouts().items()
    if name[:-4] in knockout.NAMES
  }
  if not named:
    pytest.skip(f"{reference.ABSENT} named knockouts for this case")
  for name, (in_encoder, in_actor, actions) in named.items():
    label, _, where = name.rpartition("_")
    label += f"@{case.stack.of(label).depth // 2}" if where == "mid" else ""
    removed = building.parse(label, case.stack).knockout
    roles = case.policy.roles(case.inputs)
    assert (removed.expand(roles) == in_actor[:, None]).all(), name
    roles = case.policy.encoder_roles(case.inputs)
    expanded = knockout.Knockout(removed.encoder).expand(roles)
    assert (expanded == in_encoder[:, None]).all(), name
    assert_close(case.run(removed)[0], actions, ACTIONS)


@pytest.mark.parametrize("other", reference.cases(f"{FOLDER}/checkpoint_*"))
def test_the_other_layout_gives_the_same_weights(other, tokenizer):
  first, second = (
    load(it, tokenizer, 3) for it in (other.with_name("checkpoint"), other)
  )
  jax.tree.map(np.testing.assert_array_equal, first.weights, second.weights)


@pytest.mark.parametrize(
  "file", reference.cases(f"{FOLDER}/full_size_manifest.json")
)
def test_full_size_tensors(file):
  stored = stored_lib.canonical(reference.listed(file)["model"])
  settings = {
    **{"florence_config": {}, "depth": 24, "num_heads": 16, "dim_time": 32},
    **{"len_soft_prompts": 32, "max_state_dim": 20, "use_proprio": True},
    "num_denoising_steps": 10,
  }
  config = stored_lib.xvla_config(stored, settings, views=3)
  assert config == synthetic.FULL_SIZE
  layout = stored_lib.xvla_layout(config, domain=3, domains=30)
  reference.check_accepts_exactly(layout, stored)
