"""`vt.run(capture=...)` in every family, its limits, and `draw_attention`."""

import functools

import numpy as np
import pytest

from tests import families
from tests import toy
import vlatrace_jax as vt
from vlatrace_jax import layouts
from vlatrace_jax import open_loop
from vlatrace_jax import sites
from vlatrace_jax.report import overlays
from vlatrace_jax.system import host

Role, UserError = vt.tokens.Role, vt.errors.UserError

SITES = ["prefix.resid_pre", "prefix.attention", "action.attention"]


@pytest.fixture(scope="module")
def frames():
  """The second has a longer prompt than the others."""
  return vt.frames(toy.Suite())


@pytest.fixture(scope="module")
def whole(policy, frames):
  return vt.run(policy, frames, capture=SITES)


@pytest.fixture(scope="module")
def of_family(policy, tmp_path_factory):
  @functools.cache
  def load(family):
    if family == "pi05":
      return policy
    return vt.models.load(
      families.WRITERS[family](tmp_path_factory.mktemp(family))
    )

  return load


@pytest.mark.parametrize("family", ["pi05", *families.WRITERS])
def test_capturing_every_site_changes_no_action(family, of_family, frames):
  policy = of_family(family)
  out = vt.run(policy, frames[:1], capture=sites.ALL)
  np.testing.assert_array_equal(out.actions, vt.run(policy, frames[:1]).actions)
  by_head = out.activations["action.attention"]
  assert by_head.shape[-3] == policy.description.stack.heads
  np.testing.assert_allclose(by_head.sum(axis=-1), 1, atol=1e-5)

  roles = {"prefix": "instruction", "action": "action"}
  means = [
    vt.Capture(site, layers=[1], roles=roles[site[:6]], mean="tokens")
    for site in sites.ALL
  ]
  reduced = vt.run(policy, frames[:1], capture=means).activations
  for site, found in out.activations.items():
    is_action = site in sites.ACTION
    layer_axis = 1 + (is_action and policy.description.denoising_steps > 0)
    token_axis = layer_axis + 1 + site.endswith("attention")
    of_tokens = (out.action_roles if is_action else out.roles)[0]
    chosen = of_tokens == Role[roles[site[:6]].upper()]
    wanted = found.take([1], layer_axis).compress(chosen, token_axis)
    np.testing.assert_allclose(
      reduced[site], wanted.mean(token_axis), atol=1e-5, strict=True
    )


@pytest.mark.parametrize("family", ["pi05", *families.WRITERS])
def test_each_word_has_the_tokens_that_spell_it(family, of_family):
  policy = of_family(family)
  images = np.zeros((len(policy.description.cameras), 32, 32, 3), np.uint8)
  inputs = policy.prepare("Put the café's mug, here", images, np.zeros(8))
  words = layouts.Layouts(policy).words(inputs)
  assert words.texts == ["put", "the", "café", "s", "mug", "here"]
  ids = inputs.token_ids[inputs.text_roles == Role.INSTRUCTION]
  spelled = [policy.text_of(ids[chosen]) for chosen in words.tokens]
  assert [text.strip().lower() for text in spelled] == words.texts


def test_tokens_of_a_role_keep_their_order_and_nan_fills_the_rest(
  policy, frames, whole
):
  limited = [
    vt.Capture("prefix.resid_pre", layers=[2, 0], roles="instruction"),
    vt.Capture("prefix.attention", roles=["instruction"], mean="heads"),
    "action.attention",
  ]
  out = vt.run(policy, frames, capture=limited)
  assert not out.captures["prefix.resid_pre"].is_whole
  for index, roles in enumerate(whole.roles):
    chosen = roles == Role.INSTRUCTION
    states = whole.activations["prefix.resid_pre"][index, [2, 0]][:, chosen]
    weights = whole.activations["prefix.attention"][index].mean(1)[:, chosen]
    for site, wanted in zip(SITES, [states, weights], strict=False):
      found, rest = np.split(out.activations[site][index], [chosen.sum()], 1)
      np.testing.assert_allclose(found, wanted, atol=1e-6)
      assert np.isnan(rest).all() and bool(rest.size) == (index != 1)


def test_means_leave_out_padding_and_keep_a_list_of_roles(
  policy, frames, whole
):
  means = [
    vt.Capture("prefix.resid_pre", roles=["image", "text"], mean="tokens"),
    vt.Capture("prefix.attention", mean=["layers", "tokens"]),
    vt.Capture("action.attention", mean=["steps", "tokens"]),
  ]
  found = vt.run(policy, frames, capture=means).activations
  for index, roles in enumerate(whole.roles):
    states, in_prefix, of_actions = (
      whole.activations[site][index] for site in SITES
    )
    by_role = [
      states[:, np.isin(roles, list(group))].mean(axis=1)
      for group in (vt.tokens.IMAGE, vt.tokens.TEXT)
    ]
    wanted = [
      np.stack(by_role, axis=1),
      in_prefix[:, :, roles != Role.PADDING].mean(axis=(0, 2)),
      of_actions.mean(axis=(0, 3)),
    ]
    for site, array in zip(SITES, wanted, strict=True):
      np.testing.assert_allclose(found[site][index], array, atol=1e-5)


def test_what_cannot_fit_is_refused_with_its_size(
  policy, frames, whole, monkeypatch
):
  each = whole.activations["prefix.attention"][0].nbytes
  monkeypatch.setattr(host, "free_memory", lambda: 100 * each)
  message = f"200 frames .*prefix.attention {each / 1e3:.1f} kB.*vt.Capture"
  with pytest.raises(UserError, match=message):
    vt.run(policy, [frames[1]] * 200, capture=SITES)
  means = [vt.Capture(site, mean=["layers", "tokens"]) for site in SITES]
  assert len(vt.run(policy, [frames[1]] * 200, capture=means).actions) == 200
  monkeypatch.setattr(host, "free_memory", lambda: each)
  with pytest.raises(UserError, match="Before they are reduced"):
    vt.run(policy, frames, capture=means)


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"layers": [3]}, "from 0 to 2"),
    ({"layers": []}, "not a list of values"),
    ({"roles": "imag"}, "Did you mean 'image'"),
    ({"roles": "action"}, "no token of the role action"),
    ({"mean": "steps"}, "Choose from: layers, tokens"),
    ({"layers": [0]}, "captured in two ways"),
  ],
)
def test_a_wrong_capture_is_refused(policy, frames, options, message):
  others = SITES if "two" in message else SITES[1:]
  with pytest.raises(UserError, match=message):
    capture = vt.Capture("prefix.resid_pre", **options)
    vt.run(policy, frames, capture=[capture, *others])


def test_the_figure_shows_each_heads_attention_over_its_camera(
  policy, frames, whole
):
  figure = vt.draw_attention(policy, frames[0], by="head", layers=[1])
  weights = whole.activations["action.attention"][0, :, 1, 2].mean(axis=(0, 1))
  patches = weights[whole.key_roles[0] == Role.WRIST_IMAGE]
  wrist = figure.axes[5:]
  assert wrist[0].get_title() == "wrist"
  assert wrist[3].get_title() == f"head 2: {patches.sum():.1%}"
  edges = np.array([[0, 8, 16]] * 2)
  wanted = overlays.overlay(
    frames[0].images["wrist"], patches / patches.max(), edges
  )
  np.testing.assert_allclose(wrist[3].images[0].get_array() / 1, wanted, atol=2)

  figure = vt.draw_attention(policy, frames[0], by=None, word="drawer")
  actor, (query,) = open_loop.prepare(
    policy, frames[:1], "baseline", noise=None, seed=0
  )
  spelled = actor.layout.words(actor.inputs(query.frame)).tokens[2]
  queries = np.flatnonzero(whole.roles[0] == Role.INSTRUCTION)[spelled]
  weights = whole.activations["prefix.attention"][0][:, :, queries]
  share = weights[..., whole.roles[0] == Role.MAIN_IMAGE].sum(axis=-1).mean()
  assert figure.axes[1].get_title() == f"mean: {share:.1%}"
  with pytest.raises(UserError, match="Choose from: open, the, drawer"):
    vt.draw_attention(policy, frames[0], word="stove")
