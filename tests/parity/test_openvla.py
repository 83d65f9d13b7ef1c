"""OpenVLA and OpenVLA-OFT against their authors' own outputs."""

import functools
import pathlib
import re

import jax
import numpy as np
import pytest

from tests import small_tokenizers
from tests.parity import reference
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import building
from vlatrace_jax.models import pieces
from vlatrace_jax.models.openvla import images as images_lib
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import stored as stored_lib
from vlatrace_jax.models.openvla import synthetic

Role = tokens.Role
assert_close = reference.assert_close

HIDDEN = ATTENTION = OFT_ACTIONS = 1e-4
LOGITS, ACTIONS = 5e-4, 1e-5
FOLDER = "models/openvla_*"
WITH_FILM = pathlib.Path(__file__).parents[1] / "fixtures/oft_film/case_0.npz"


@functools.cache
def load(folder, **options):
  return models.load(folder / "checkpoint", dtype="float32", **options)


@functools.partial(jax.jit, static_argnames=("policy", "taps"))
def forward(policy, weights, inputs, removed, blocked_tokens, taps):
  extras = {"blocked_tokens": blocked_tokens, "taps": taps}
  context, prefix = policy.encode(weights, inputs, removed, **extras)
  actions, rest = policy.decode(weights, context, None, removed, **extras)
  return actions, prefix, rest


class Case:
  """A recording, and our run of it. Our sequence has padding too."""

  def __init__(self, file, tokenizer):
    self.folder = file.parent
    self.stored = stored = np.load(file, allow_pickle=False)
    self.is_oft = "action_token_ids" not in stored
    options = {"unnorm_key": str(stored["unnorm_key"]), "tokenizer": tokenizer}
    if self.is_oft:
      options["camera_count"] = len(stored["images"])
      options["action_horizon"] = len(stored["actions"])
    self.load = functools.partial(load, file.parent, **options)
    self.policy = self.load()
    self.stack = self.policy.description.stack
    self.prepared = self.policy.prepare(
      str(stored["prompt"]),
      stored["images_raw"][:, ::-1, ::-1],
      stored.get("state"),
    )
    # The recording has Llama's ids, and our small tokenizer has others.
    roles = np.where(
      np.isin(stored["idx_text"], stored["idx_instruction"]),
      *(Role.INSTRUCTION, Role.TEMPLATE),
    )
    text = pieces.pad(
      stored["token_ids"], [Role.BOS, *roles[:-1], Role.NEWLINE]
    )
    self.inputs = policy_lib.Inputs(
      stored["images"], *text, self.prepared.state
    )
    self.roles = self.policy.roles(self.inputs)
    self.real = np.flatnonzero(self.roles != Role.PADDING)

  def at(self, name):
    return self.real[self.stored[f"idx_{name}"]]

  def run(self, removed=None, blocked_tokens=None, *, taps=True):
    actions, record, rest = jax.device_get(
      forward(
        *(self.policy, self.policy.weights, self.inputs),
        *(removed or knockout.none(self.stack), blocked_tokens),
        policy_lib.Taps(hidden=taps, attention=taps),
      )
    )
    for name in {"hidden", "final"} & rest.keys():
      rest[name] = np.concatenate([record[name], rest[name]], axis=-2)
    return actions, record | rest

  def check_outputs(self, result, prefix=""):
    (actions, record), stored = result, self.stored
    atol = OFT_ACTIONS if self.is_oft else ACTIONS
    for ours, name in [
      (actions, "actions_normalized"),
      (self.policy.unnormalize(actions), "actions"),
    ]:
      assert_close(ours, np.atleast_2d(stored[prefix + name]), atol)
    for part in ("image", "text"):
      reference.assert_states(
        record["hidden"][:, self.at(part)].mean(axis=1, dtype=np.float64),
        stored[f"{prefix}hidden_{part}_mean"],
        HIDDEN,
        stored,
      )
    if not self.is_oft:
      ids, logits = record["token_ids"], record["logits"]
      np.testing.assert_array_equal(ids, stored[f"{prefix}action_token_ids"])
      assert_close(
        logits[:, 31744:32000], stored[f"{prefix}action_logits"], LOGITS
      )
      total = jax.nn.logsumexp(logits, axis=-1)
      assert_close(total, stored[f"{prefix}logits_logsumexp"], LOGITS)

  def names(self):
    if not len(self.stored.get("ko_names", ())):
      pytest.skip(f"{reference.ABSENT} knockouts for this case")
    return self.stored["ko_names"].tolist()

  def ours(self, name):
    """Returns a stored mask's readout and label, and whether BOS differs."""
    match = re.fullmatch(
      r"(prefill_no_(?:image|vl)_)?(?:(gen|slots)_no_(\w+)_)?(all|mid)", name
    )
    if match is None:
      return None
    prefill, kind, keys, where = match.groups()
    terms = [prefill[:-1]] if prefill else []
    if kind:
      keys = keys.removesuffix("_bos")
      terms.append("action:proprio" if keys == "proprio" else f"gen_no_{keys}")
    label = "+".join(terms)
    label += f"@{self.stack.depth // 2}" if where == "mid" else ""
    inexact = (keys == "text" and "_bos" not in name) or (
      prefill and self.is_oft
    )
    return "text" if kind == "slots" else "action", label, bool(inexact)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
  return small_tokenizers.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(
  scope="module",
  params=[
    *reference.cases(f"{FOLDER}/case_*.npz"),
    pytest.param(WITH_FILM, id="oft_film"),
  ],
)
def case(request, tokenizer):
  return Case(request.param, tokenizer)


def test_pooled_views(case):
  text = tokens.TEXT - {Role.BOS}
  reference.check_pooled(case.policy, case.inputs, case.stored, HIDDEN, text)


def test_pictures_and_the_state(case):
  stored = case.stored

  def apart(ours, theirs):
    return np.abs(ours.astype(int) - theirs)

  assert apart(case.prepared.images, stored["images"]).mean() < 1.5
  # Only the JPEG decoders differ by more than rounding.
  resized = images_lib.resize(
    stored["image0_after_jpeg"], len(stored["images"][0])
  )
  assert apart(resized, stored["image0_after_resize"]).max() <= 1
  cropped = apart(
    images_lib.crop(stored["image0_after_resize"]), stored["images"][0]
  )
  assert cropped.max() <= 1 and cropped.mean() < 1e-3
  if "state_normalized" in stored:
    assert_close(case.prepared.state, stored["state_normalized"], 1e-6)


def test_tokens_with_the_checkpoints_own_tokenizer(case):
  if not (case.folder / "checkpoint/tokenizer.model").exists():
    pytest.skip(f"{reference.ABSENT} tokenizer for this case")
  ids, roles = case.load(tokenizer=None).tokenize(str(case.stored["prompt"]))
  np.testing.assert_array_equal(ids, case.inputs.token_ids)
  np.testing.assert_array_equal(roles, case.inputs.text_roles)


def test_vision_features(case):
  @jax.jit
  def features(weights, inputs):
    film = (None, None)
    if case.is_oft:
      film = weights.modulations(inputs, sites.none(case.stack))
    return jax.vmap(lambda it: weights.backbone.features(it, film))(
      inputs.images
    )

  ours = np.concatenate(features(case.policy.weights, case.inputs))
  reference.assert_states(
    ours[::16], case.stored["vision_features_sub"], HIDDEN, case.stored
  )


def test_roles_and_edges(case):
  for name, roles in [
    ("image", tokens.IMAGE),
    ("action", {Role.ACTION}),
    ("text", case.stack.text - {Role.BOS}),
  ]:
    where = np.flatnonzero(np.isin(case.roles, list(roles)))
    np.testing.assert_array_equal(where, case.at(name))
  base = case.stored["base_mask"] & ~np.eye(len(case.real), dtype=bool)
  queries, keys = (
    case.roles[case.real[it]].tolist() for it in np.nonzero(base)
  )
  assert set(zip(queries, keys, strict=True)) == case.stack.edges


def test_every_layer_the_attention_and_the_actions(case):
  result = actions, record = case.run()
  case.check_outputs(result)
  stored, probe = case.stored, case.at("probe")
  reference.assert_states(
    record["hidden"][:, probe], stored["hidden_probe"], HIDDEN, stored
  )
  reference.assert_states(
    record["final"][probe], stored["final_probe"], HIDDEN, stored
  )
  reference.assert_states(
    record["final"][case.at("readout")], stored["final_readout"], HIDDEN, stored
  )
  assert not record["attention"][..., case.roles == Role.PADDING].any()
  assert_close(
    record["attention"][..., case.real], stored["attn_action"], ATTENTION
  )
  assert_close(
    case.policy.to_env(actions, None),
    np.atleast_2d(stored["actions_env"]),
    OFT_ACTIONS if case.is_oft else ACTIONS,
  )
  assert_close(case.run(taps=False)[0], actions, ACTIONS)


def test_every_knockout_as_a_token_mask(case):
  size = len(case.roles)
  for name in case.names():
    blocked = np.zeros((case.stack.depth, size, size), bool)
    blocked[:, case.real[:, None], case.real] = case.stored[
      f"ko.{name}.blocked"
    ]
    case.check_outputs(case.run(blocked_tokens=blocked), f"ko.{name}.")


def test_named_knockouts_are_the_stored_masks_and_act_alike(case):
  mapped = {name: it for name in case.names() if (it := case.ours(name))}
  if not mapped:
    pytest.skip(f"{reference.ABSENT} named knockouts for this case")
  for name, (readout, label, but_for_bos) in mapped.items():
    stack = case.load(readout=readout).description.stack
    removed = building.parse(label, stack).knockout
    theirs = case.stored[f"ko.{name}.blocked"][:, None]
    differs = removed.expand(case.roles[case.real]) != theirs
    differs &= case.stored["base_mask"]
    assert not differs[..., 1:, 1:].any(), name
    assert differs.any() == but_for_bos, name
    if not but_for_bos:
      case.check_outputs(case.run(removed), f"ko.{name}.")


def test_no_film_is_the_original_without_the_instruction_in_film(tokenizer):
  case = Case(WITH_FILM, tokenizer)
  theirs = case.stored["actions_no_film"]
  assert np.abs(theirs - case.stored["actions_normalized"]).max() > 0.01
  actions, _ = case.run(building.parse("no_film", case.stack).knockout)
  assert_close(actions, theirs, OFT_ACTIONS)


@pytest.mark.parametrize(
  "file", reference.cases(f"{FOLDER}/full_size_manifest.json")
)
def test_full_size_tensors(file):
  groups = reference.listed(file)
  stored = groups.pop("model")
  for part, listed in groups.items():
    stored |= {f"{part}.{name}": it for name, it in listed.items()}
  stored = stored_lib.canonical(stored)
  vlm = stored_lib.backbone_config(stored, {})
  assert vlm == synthetic.FULL_SIZE
  config = network.Config(vlm, 32_000)
  if groups:
    config = stored_lib.oft_config(stored, vlm, 8)
  reference.check_accepts_exactly(stored_lib.layout_of(config), stored)
