"""Every site of every family can be captured and edited."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import families
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import named_weights
from vlatrace_jax.plugins import policies

Role = tokens.Role

# The weights of the transformer that each stack of sites is in.
BLOCKS = {
  "pi05": {"prefix": "language", "action": "expert"},
  "openvla": dict.fromkeys(["prefix", "action"], "backbone/language"),
  "openvla_oft": dict.fromkeys(["prefix", "action"], "backbone/language"),
  "xvla": {"prefix": "florence/encoder", "action": "actor"},
  "smolvla": {"prefix": "backbone/language", "action": "expert"},
}


def forward(policy, weights, inputs, noise, hooks):
  context, encoded = policy_lib.encode(policy, weights, inputs, hooks)
  actions, decoded = policy_lib.decode(policy, weights, context, noise, hooks)
  captures = {site: (encoded | decoded)[site] for site in hooks.capture}
  return actions, captures


class Subject:
  """A policy, and one program that edits and captures all its sites."""

  def __init__(self, policy):
    self.policy, self.described = policy, policy.description
    self.inputs = self.prepare("open the drawer")
    shape = self.described.noise_shape
    self.noise = np.random.default_rng(1).standard_normal(shape, np.float32)
    self.nothing = sites.none(self.described.stack)
    self.program = jax.jit(functools.partial(forward, policy))
    self.shapes = self.trace(self.nothing.replace(capture=sites.ALL))[1]
    self.actions, self.captures = self.run()

  def prepare(self, text):
    shape = (len(self.described.cameras), 32, 32, 3)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return self.policy.prepare(text, images, np.linspace(0, 1, 8))

  def trace(self, hooks):
    weights = self.policy.weights
    return self.program.eval_shape(weights, self.inputs, self.noise, hooks)

  def zeros(self, site, dtype=np.float32):
    return np.zeros(self.shapes[site].shape, dtype)

  def run(self, *edits, weights=None, inputs=None, removed=None):
    """Fills edits up to one structure and shape, so that nothing recompiles."""
    given = {edit.site: edit for edit in edits}
    hooks = sites.Hooks(removed or self.nothing.knockout, capture=sites.ALL)
    for site in sites.ALL:
      edit, zeros = given.get(site, sites.Edit(site)), self.zeros(site)
      hooks = hooks.with_edit(
        sites.Edit(
          site,
          keep=zeros + edit.keep,
          value=zeros + edit.value,
          where=self.zeros(site, bool) | edit.where,
          roles=np.ones(len(Role), bool) if edit.roles is None else edit.roles,
        )
      )
    weights = self.policy.weights if weights is None else weights
    return jax.device_get(
      self.program(weights, inputs or self.inputs, self.noise, hooks)
    )

  def has_steps(self, site):
    return site in sites.ACTION and self.described.denoising_steps > 0

  def zeroed(self, stack, weight, index):
    """Returns the weights, with part of one set to zero."""
    name = f"{BLOCKS[self.described.family][stack]}/{weight}"
    name += "/kernel" if self.described.family == "xvla" else ""
    weights = named_weights.of(self.policy.weights)
    weights[name] = weights[name].at[index].set(0)
    skeleton = jax.tree.map(jnp.zeros_like, self.policy.weights)
    return named_weights.fill(skeleton, weights)


@pytest.fixture(scope="module")
def subjects(checkpoint, tmp_path_factory):
  @functools.cache
  def of(family):
    if family == "pi05":
      return Subject(toy.load_policy(checkpoint))
    folder = families.WRITERS[family](tmp_path_factory.mktemp(family))
    return Subject(models.load(folder))

  return of


@pytest.fixture(params=list(BLOCKS))
def subject(request, subjects):
  return subjects(request.param)


@pytest.fixture
def pi05(subjects):
  return subjects("pi05")


def assert_close(found, wanted):
  np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_captures_agree_with_the_taps_and_change_no_action(subject):
  policy, captures = subject.policy, subject.captures
  taps = sites.Taps(hidden=True, attention=True)

  @jax.jit
  def tapped(weights, inputs, noise, removed):
    context, encoded = policy.encode(weights, inputs, removed, taps=taps)
    return encoded, *policy.decode(weights, context, noise, removed, taps=taps)

  encoded, actions, decoded = tapped(
    policy.weights, subject.inputs, subject.noise, subject.nothing.knockout
  )
  assert_close(subject.actions, actions)
  count = captures["prefix.resid_pre"].shape[1]
  hidden = {
    "prefix": encoded["hidden"][:, :count],
    "action": decoded.get("hidden", encoded["hidden"][:, count:]),
  }
  for stack, states in hidden.items():
    assert_close(captures[f"{stack}.resid_pre"], states[..., :-1, :, :])
    assert_close(captures[f"{stack}.resid_post"], states[..., 1:, :, :])
  # In OpenVLA and OFT, the tap's first query is the prompt's last token.
  weights = decoded["attention"]
  if subject.described.family.startswith("openvla"):
    weights = weights[:, 1:]
  by_head = captures["action.attention"][..., : weights.shape[-2], :]
  assert by_head.shape[-3] == subject.described.stack.heads
  assert_close(by_head.mean(axis=-3), weights)


@pytest.mark.parametrize("site", sites.ALL)
def test_an_edit_acts_where_it_is_told_and_reaches_what_follows(subject, site):
  before, name = subject.captures[site], site.split(".")[1]
  place = (1, 1) if subject.has_steps(site) else (1,)  # A step, and a layer.
  where = subject.zeros(site, bool)
  where[place] = np.random.default_rng(0).random(where[place].shape) < 0.5
  value = 0.3 * (before != 0)
  _, captures = subject.run(sites.Edit(site, 0.5, value, where))

  wanted = np.where(where, 0.5 * before + value, before)
  found = captures[site]
  if subject.described.family == "openvla" and site in sites.ACTION:
    # The edit changes which tokens are generated after the first.
    axis = 2 if name == "attention" else 1
    found, wanted = found.take(0, axis), wanted.take(0, axis)
  assert_close(found[place], wanted[place])
  np.testing.assert_array_equal(found[0], wanted[0])
  output = site.replace(name, "resid_post")
  moved = captures[output][place] - subject.captures[output][place]
  assert np.abs(moved).max() > 1e-3
  assert subject.program._cache_size() == 1


def test_an_edit_can_choose_tokens_by_role(subject):
  roles = subject.policy.encoder_roles(subject.inputs)
  chosen = roles[roles != Role.ACTION] == Role.INSTRUCTION
  of_instruction = np.arange(len(Role)) == Role.INSTRUCTION
  for site, axis in [("prefix.resid_pre", 0), ("prefix.attention", 1)]:
    _, captures = subject.run(sites.Edit(site, keep=0, roles=of_instruction))
    after = np.moveaxis(captures[site][0], axis, 0)
    before = np.moveaxis(subject.captures[site][0], axis, 0)
    assert before[chosen].any() and not after[chosen].any()
    np.testing.assert_array_equal(after[~chosen], before[~chosen])


@pytest.mark.parametrize("stack", ["prefix", "action"])
@pytest.mark.parametrize(
  ("name", "weight"), [("head_out", "out"), ("mlp_hidden", "down")]
)
def test_ablating_equals_zeroing_the_weights_that_read_it(
  subject, stack, name, weight
):
  blocks, edits = BLOCKS[subject.described.family], []
  for other in blocks:
    if blocks[other] == blocks[stack]:
      where = subject.zeros(f"{other}.{name}", bool)
      units = where if name == "head_out" else where[..., None]
      units[..., 0, :, 1, :] = True  # Layer 0, and head or neuron 1.
      edits.append(sites.Edit(f"{other}.{name}", keep=0, where=where))
  actions, captures = subject.run(*edits)
  wanted, states = subject.run(weights=subject.zeroed(stack, weight, (0, 1)))
  assert_close(actions, wanted)
  last = "action.resid_post"
  assert_close(captures[last], states[last])
  assert np.abs(captures[last] - subject.captures[last]).max() > 1e-4


def test_patching_the_first_layer_gives_the_donors_actions(subject):
  site, donor = "prefix.resid_pre", subject.inputs
  is_word = donor.text_roles == Role.INSTRUCTION
  donor = donor._replace(token_ids=donor.token_ids + is_word)
  wanted, given = subject.run(inputs=donor)
  first = subject.zeros(site, bool)
  first[0] = True
  actions, captures = subject.run(sites.Edit(site, 0, given[site], first))
  assert_close(actions, wanted)
  last = "action.resid_post"
  assert_close(captures[last], given[last])
  assert np.abs(given[last] - subject.captures[last]).max() > 1e-3


def test_patched_attention_undoes_a_knockout_but_reaches_no_padding(subject):
  site, last = "action.attention", "action.resid_post"
  removed = knockout.named("gen_no_image", subject.described.stack)
  _, blind = subject.run(removed=removed)
  assert np.abs(blind[last] - subject.captures[last]).max() > 1e-3
  # Weight is offered to every edge that the model does not have.
  donor = np.where(subject.captures[site] == 0, 1, subject.captures[site])
  _, captures = subject.run(sites.Edit(site, 0, donor), removed=removed)
  assert_close(captures[last], subject.captures[last])


def test_edits_broadcast_apply_functions_and_keep_their_order(pi05):
  site = "action.mlp_out"
  before = pi05.captures[site]
  vector = np.linspace(-1, 1, before.shape[-1], dtype=np.float32)
  second_layer = (np.arange(3) == 1)[:, None, None]
  edits = (
    sites.Edit(site, value=vector, where=second_layer),
    sites.Edit(site, keep=2, where=second_layer, function=jnp.tanh),
  )
  hooks = pi05.nothing.replace(edits=edits, capture=(site,))
  _, captures = jax.jit(functools.partial(forward, pi05.policy))(
    pi05.policy.weights, pi05.inputs, pi05.noise, hooks
  )
  assert_close(captures[site][0, 0], before[0, 0])
  assert_close(captures[site][0, 1], 2 * np.tanh(before[0, 1] + vector))


def test_each_of_two_transformers_gets_its_own_token_mask(subjects):
  subject = subjects("xvla")
  policy, inputs = subject.policy, subject.inputs
  stack = subject.described.stack
  removed = knockout.named("prefill", stack) | knockout.named(
    "gen_no_text", stack
  )
  in_encoder = knockout.Knockout(removed.encoder)
  hooks = subject.nothing.replace(
    blocked_tokens=removed.expand(policy.roles(inputs))[:, 0],
    encoder_blocked_tokens=in_encoder.expand(policy.encoder_roles(inputs))[
      :, 0
    ],
  )
  actions, _ = jax.jit(functools.partial(forward, policy))(
    policy.weights, inputs, subject.noise, hooks
  )
  wanted, _ = subject.run(removed=removed)
  assert np.abs(wanted - subject.actions).max() > 1e-3
  assert_close(actions, wanted)


def test_guided_decoding_makes_the_edits(subjects):
  subject = subjects("openvla")
  policy, weights = subject.policy, subject.policy.weights
  edit = sites.Edit("action.resid_post", keep=-1.0)
  hooks = subject.nothing.with_edit(edit)

  @jax.jit
  def guided(weights, inputs):
    context, _ = policy_lib.encode(policy, weights, inputs, hooks)
    return policy_lib.decode_guided(
      policy, (weights, weights), (context, context), hooks, 1.0
    )

  wanted, _ = subject.run(edit)
  assert np.abs(wanted - subject.actions).max() > 0.01
  assert_close(guided(weights, subject.inputs), wanted)


@pytest.mark.parametrize(
  ("edit", "message"),
  [
    (sites.Edit("prefix.resid"), "Did you mean 'prefix.resid_pre'"),
    (sites.Edit("prefix.mlp_out", value=np.ones(5)), r"`value`.*\(5,\)"),
    # One layer too few would otherwise be clamped to the last that is there.
    (sites.Edit("prefix.mlp_out", where=np.ones((2, 1, 1), bool)), "`where`"),
    (sites.Edit("prefix.mlp_out", keep=np.ones((1, 1, 1, 1))), "`keep`"),
    (sites.Edit("prefix.mlp_out", roles=np.array([Role.BOS])), "`roles`"),
    (sites.Edit("action.head_out", function=jnp.sum), r"returns \(\)"),
  ],
)
def test_a_wrong_edit_is_refused_before_compiling(pi05, edit, message):
  with pytest.raises(errors.UserError, match=message):
    pi05.trace(pi05.nothing.with_edit(edit))


def test_a_wrapper_does_not_inherit_sites(pi05):
  class Wrapper:
    def __getattr__(self, name):
      if name == "for_suite":
        raise AttributeError(name)
      return getattr(pi05.policy, name)

  hooks = pi05.nothing.replace(capture=("prefix.resid_pre",))
  with pytest.raises(errors.UserError, match="declares no sites"):
    policy_lib.encode(policies.complete(Wrapper()), None, pi05.inputs, hooks)
