"""π0.5 against openpi's own outputs."""

import functools
import json
import re

import jax
import numpy as np
import pytest

from tests.parity import reference
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import building
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import openpi_weights

HIDDEN = ATTENTION = 1e-4
ACTIONS = 1e-3
FOLDER = "models/pi05_openpi*"


assert_close = reference.assert_close


@functools.cache
def load(folder, horizon, state_in_prompt, dtype="float32"):
  return models.load(
    folder / "checkpoint",
    action_horizon=horizon,
    state_in_prompt=state_in_prompt,
    replan_steps=1,
    tokenizer=next(folder.glob("*tokenizer.model"), None),
    dtype=dtype,
  )


@functools.partial(jax.jit, static_argnames=("policy", "taps"))
def forward(policy, weights, inputs, noise, removed, blocked_tokens, taps):
  extras = {"blocked_tokens": blocked_tokens, "taps": taps}
  context, prefix = policy.encode(weights, inputs, removed, **extras)
  actions, expert = policy.decode(weights, context, noise, removed, **extras)
  return actions, prefix, expert


class Case:
  """A recording, and our run of it. Our sequence lacks most unused slots."""

  def __init__(self, file):
    self.folder = file.parent
    self.stored = stored = np.load(file, allow_pickle=False)
    spelled = stored.get("token_ids_discrete_state")
    self.load = functools.partial(load, self.folder, len(stored["noise"]))
    self.state_in_prompt = np.array_equal(stored["token_ids"], spelled)
    self.policy = self.load(self.state_in_prompt)
    self.stack = self.policy.description.stack
    self.inputs = self.prepare(self.policy, stored["images"])
    self.roles = self.policy.roles(self.inputs)
    self.ours = np.flatnonzero(self.roles != tokens.Role.PADDING)
    self.theirs = np.concatenate(
      [stored[f"idx_{part}"] for part in ("image", "text", "action")]
    )
    self.index = dict(zip(self.theirs, self.ours, strict=True))

  def prepare(self, policy, images):
    return policy.prepare(
      str(self.stored["prompt"]), images, self.stored["state"]
    )

  def at(self, name):
    return [self.index[i] for i in self.stored[f"idx_{name}"]]

  def run(self, removed=None, blocked_tokens=None, *, policy=None, taps=True):
    policy = policy or self.policy
    return jax.device_get(
      forward(
        policy,
        policy.weights,
        self.inputs,
        self.stored["noise"],
        removed or knockout.none(self.stack),
        blocked_tokens,
        policy_lib.Taps(hidden=taps, attention=taps),
      )
    )

  def check_outputs(self, result, prefix=""):
    actions, record, _ = result
    assert_close(actions, self.stored[f"{prefix}actions_normalized"], ACTIONS)
    assert_close(
      self.policy.to_env(actions, self.stored["state"]),
      self.stored[f"{prefix}actions"],
      ACTIONS,
    )
    for part in ("image", "text"):
      reference.assert_states(
        record["hidden"][:, self.at(part)].mean(axis=1, dtype=np.float64),
        self.stored[f"{prefix}hidden_{part}_mean"],
        HIDDEN,
        self.stored,
      )

  def stored_mask(self, name):
    return self.stored[f"ko.{name}.blocked"][
      :, self.theirs[:, None], self.theirs
    ]

  def label(self, name):
    """Returns our label for a stored knockout, if its parts are our names."""
    part = "|".join(sorted(knockout.NAMES, key=len, reverse=True))
    match = re.fullmatch(rf"((?:(?:{part})_)+)(all|mid)", name)
    if match is None:
      return None
    label = "+".join(re.findall(rf"({part})_", match[1]))
    return label if match[2] == "all" else f"{label}@{self.stack.depth // 2}w1"


@pytest.fixture(scope="module", params=reference.cases(f"{FOLDER}/case_*.npz"))
def case(request):
  return Case(request.param)


def test_pooled_views(case):
  text = tokens.TEXT | {tokens.Role.PROPRIO}
  reference.check_pooled(case.policy, case.inputs, case.stored, HIDDEN, text)


def test_images(case):
  turned = case.stored["images_raw"][:, ::-1, ::-1]
  ours = case.prepare(case.policy, turned).images
  assert_close(ours.astype(int), case.stored["images"], 1)
  np.testing.assert_array_equal(case.inputs.images, case.stored["images"])
  assert_close(
    network.pixels(case.inputs.images)[:, ::8, ::8],
    case.stored["pixel_values_sub"][case.stored["image_mask"]],
    1e-6,
  )


def test_tokens_in_both_prompt_styles(case):
  styles = {"": case.state_in_prompt, "_discrete_state": True}
  for suffix, state_in_prompt in styles.items():
    if suffix and f"token_ids{suffix}" not in case.stored:
      continue
    inputs = case.prepare(case.load(state_in_prompt), case.stored["images"])
    np.testing.assert_array_equal(
      inputs.token_ids[inputs.text_roles != tokens.Role.PADDING],
      case.stored[f"token_ids{suffix}"][case.stored[f"token_mask{suffix}"]],
    )


def test_roles_and_positions(case):
  def where(roles):
    return np.flatnonzero(np.isin(case.roles, list(roles))).tolist()

  assert where(tokens.IMAGE) == case.at("image")
  assert where(case.stack.text) == case.at("text")
  assert where({tokens.Role.ACTION}) == case.at("action")
  if "idx_instruction" in case.stored:
    assert where({tokens.Role.INSTRUCTION}) == case.at("instruction")
  positions = case.stored["positions"][case.theirs]
  np.testing.assert_array_equal(positions, np.arange(len(case.ours)))


def test_declared_edges_are_those_of_the_base_mask(case):
  base = case.stored["base_mask"][case.theirs[:, None], case.theirs]
  roles = case.roles[case.ours].tolist()
  declared = [
    [(query, key) in case.stack.edges for key in roles] for query in roles
  ]
  np.testing.assert_array_equal(declared | np.eye(len(base), dtype=bool), base)


def test_every_layer_of_the_prefix_and_the_actions(case):
  result = _, record, _ = case.run()
  case.check_outputs(result)
  probe = case.at("probe")
  reference.assert_states(
    record["hidden"][:, probe], case.stored["hidden_probe"], HIDDEN, case.stored
  )
  reference.assert_states(
    record["final"][probe], case.stored["final_probe"], HIDDEN, case.stored
  )
  for part in ("image", "text"):
    reference.assert_states(
      record["final"][case.at(part)].mean(axis=0, dtype=np.float64),
      case.stored[f"final_{part}_mean"],
      HIDDEN,
      case.stored,
    )


def test_every_layer_and_step_of_the_expert(case):
  _, _, record = case.run()
  assert_close(record["time"], case.stored["flow_times"], 1e-6)
  assert_close(record["conditioning"], case.stored["time_cond"], ACTIONS)
  assert_close(record["noisy_actions"], case.stored["flow_x"], ACTIONS)
  reference.assert_states(
    record["hidden"][0],
    case.stored["action_hidden_first_step"],
    HIDDEN,
    case.stored,
  )
  reference.assert_states(
    record["final"], case.stored["action_final"], HIDDEN, case.stored
  )


def test_attention(case):
  seen = case.run()[2]["attention"]
  assert not seen[..., case.roles == tokens.Role.PADDING].any()
  spread = np.zeros((*seen.shape[:-1], len(case.stored["positions"])))
  spread[..., case.theirs] = seen[..., case.ours]
  assert_close(spread[0], case.stored["attn_action_first_step"], ATTENTION)
  assert_close(spread[-1], case.stored["attn_action_last_step"], ATTENTION)
  assert_close(spread.mean(axis=2), case.stored["attn_action_mean"], ATTENTION)


def test_the_program_without_taps(case):
  actions, _, _ = case.run(taps=False)
  assert_close(actions, case.stored["actions_normalized"], ACTIONS)


def test_every_knockout_as_a_token_mask(case):
  if not len(case.stored.get("ko_names", ())):
    pytest.skip(f"{reference.ABSENT} knockouts for this case")
  size = len(case.roles)
  for name in case.stored["ko_names"]:
    blocked = np.zeros((case.stack.depth, size, size), bool)
    blocked[:, case.ours[:, None], case.ours] = case.stored_mask(name)
    case.check_outputs(case.run(blocked_tokens=blocked), f"ko.{name}.")


def test_named_knockouts_are_the_stored_masks_and_act_alike(case):
  labels = {name: case.label(name) for name in case.stored.get("ko_names", ())}
  if not any(labels.values()):
    pytest.skip(f"{reference.ABSENT} named knockouts for this case")
  for name, label in labels.items():
    if label is not None:
      removed = building.parse(label, case.stack).knockout
      expanded = removed.expand(case.roles[case.ours])
      assert (expanded == case.stored_mask(name)[:, None]).all(), name
      case.check_outputs(case.run(removed), f"ko.{name}.")


@pytest.mark.parametrize(
  "file", reference.cases(f"{FOLDER}/full_size_manifest.json")
)
def test_full_size_shapes(file):
  stored = json.loads(file.read_text())["tensors"]["params"]
  ours = openpi_weights.stored_shapes(network.FULL_SIZE)
  assert ours == {name: tuple(shape) for name, shape in stored.items()}
