"""`ablate`, `steer`, `patch` and `hook` on frames, in every family."""

import functools
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

from tests import cases
from tests import families
from tests import toy
import vlatrace_jax as vt
from vlatrace_jax.models import base
from vlatrace_jax.models import named_weights

Role, UserError = vt.tokens.Role, vt.errors.UserError

# The output projection of the transformer that the `action` stack is in.
PROJECTIONS = {
  "pi05": "expert/out",
  "pi0": "expert/out",
  "smolvla": "expert/out",
  "openvla": "backbone/language/out",
  "openvla_oft": "backbone/language/out",
  "xvla": "actor/out/kernel",
}
PI0 = pathlib.Path(__file__).parent / "fixtures/pi0_openpi"
LAST = "action.resid_post"
TEXT, AS_LONG = "put the bowl on the plate", "put the plate on the bowl"
LONGER = "put the black bowl and the butter on the plate"


def frame_of(text=TEXT, seed=0):
  images = np.random.default_rng(seed).integers(0, 256, (2, 32, 32, 3), "u1")
  cameras = ("main", "wrist")
  return vt.Frame.from_stacked(text, cameras, images, np.linspace(0, 1, 8))


def told(text):
  return "instruction=" + text.replace(" ", "_")


def assert_close(found, wanted):
  np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def assert_same_run(found, wanted):
  """OpenVLA's actions are coarse, so this compares the last states too."""
  assert_close(found.actions, wanted.actions)
  assert_close(found.activations[LAST], wanted.activations[LAST])


def assert_other_run(found, wanted):
  assert np.abs(found.activations[LAST] - wanted.activations[LAST]).max() > 1e-4


@pytest.fixture(scope="module")
def openers(checkpoint, tmp_path_factory):
  @functools.cache
  def of(family):
    if family == "pi05":
      return functools.partial(toy.load_policy, checkpoint)
    if family == "pi0":
      return functools.partial(
        vt.models.load,
        PI0 / "checkpoint",
        openpi_config="pi0_libero",
        tokenizer=PI0 / "tokenizer.model",
      )
    folder = families.WRITERS[family](tmp_path_factory.mktemp(family))
    return functools.partial(vt.models.load, folder)

  return of


@pytest.mark.parametrize(
  "family",
  [
    family if family in ("pi05", "openvla") else cases.lengthy(family)
    for family in PROJECTIONS
  ],
)
def test_every_family_makes_the_edits_and_no_others(family, openers):
  policy, frames = openers(family)(), [frame_of()]
  described = policy.description
  run = functools.partial(vt.run, policy, frames, capture=[LAST])
  usual = run()
  zero = np.zeros(described.widths["prefix.resid_pre"])
  idle = [
    vt.hook("action.mlp_hidden", lambda x: x),
    vt.steer("prefix.resid_pre", zero),
  ]
  assert_same_run(run(idle), usual)

  donors = run(told(AS_LONG))
  assert_other_run(donors, usual)
  patched = run(vt.patch("prefix.resid_pre", told(AS_LONG), layers=[0]))
  assert_same_run(patched, donors)

  stacks = ["action", "prefix"] if "openvla" in family else ["action"]
  ablated = run(
    [vt.ablate(f"{stack}.head_out", layers=[0], heads=[1]) for stack in stacks]
  )
  assert_other_run(ablated, usual)
  weights = named_weights.of(policy.weights)
  weights[PROJECTIONS[family]] = weights[PROJECTIONS[family]].at[0, 1].set(0)
  zeroed = named_weights.fill(policy.weights, weights)
  policy._weights = base.Weights(lambda: (zeroed, ""))
  assert_same_run(ablated, run())


@pytest.mark.parametrize("family", PROJECTIONS)
def test_the_widths_are_those_of_the_captures(family, openers):
  policy = openers(family)()
  widths = policy.description.widths
  out = vt.run(policy, [frame_of()], capture=list(widths))
  assert len(widths) == 10
  assert {site: out.activations[site].shape[-1] for site in widths} == widths


def test_steering_adds_its_vector_only_where_it_is_told(policy, tmp_path):
  site, vector = "prefix.resid_pre", np.linspace(-1, 1, 16)
  run = functools.partial(vt.run, policy, [frame_of()], capture=[site])
  steered = run(vt.steer(site, vector, strength=2, layers=1, roles="image"))

  added = (steered.activations[site] - run().activations[site])[0]
  is_image = np.isin(steered.roles[0], list(vt.tokens.IMAGE))
  assert_close(added[0], 0)
  assert_close(added[1], 2 * is_image[:, None] * vector)
  np.save(tmp_path / "v.npy", 2 * vector)
  label = f"steer={site}:vector=[{tmp_path}/v.npy]:roles=image@1"
  np.testing.assert_array_equal(run(label).actions, steered.actions)


def test_a_mean_is_over_frames_and_the_tokens_of_a_role(policy):
  site, frames = "prefix.resid_pre", [frame_of(), frame_of(LONGER, seed=1)]
  run = functools.partial(vt.run, policy, frames, capture=[site])
  usual, ablated = run(), run(vt.ablate(site, to="mean", layers=[1]))
  before, after = (out.activations[site][:, 1] for out in (usual, ablated))
  for role in (Role.WRIST_IMAGE, Role.INSTRUCTION):
    chosen = usual.roles == role
    assert_close(after[chosen] - before[chosen].mean(axis=0), 0)


def test_a_resampling_takes_every_token_from_another_frame(policy):
  site, frames = "prefix.resid_pre", [frame_of(), frame_of(LONGER, seed=1)]
  run = functools.partial(vt.run, policy, frames, capture=[site])
  usual, ablated = run(), run(vt.ablate(site, to="resample", layers=[1]))
  before, after = (out.activations[site][:, 1] for out in (usual, ablated))
  is_image = usual.roles[0] == Role.MAIN_IMAGE
  assert_close(after[:, is_image], before[::-1, is_image])
  words = after[1, usual.roles[1] == Role.INSTRUCTION]
  offered = before[0, usual.roles[0] == Role.INSTRUCTION]
  distances = np.abs(words[:, None] - offered).max(axis=-1)
  assert_close(distances.min(axis=1), 0)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_longer_donor_gives_its_common_start_and_end(
  policy, caplog, is_stored
):
  site = "prefix.resid_pre"
  run = functools.partial(vt.run, policy, [frame_of()], capture=[site])
  usual, donors = run(), run(told(LONGER))
  donor = donors if is_stored else told(LONGER)

  patched = run(vt.patch(site, donor, layers=[1]))

  def at(out, role):
    return out.activations[site][0, 1, out.roles[0] == role]

  words, donor_words = (
    out.tokens[0, out.roles[0] == Role.INSTRUCTION].tolist()
    for out in (usual, donors)
  )
  (bowl,) = [place for place, word in enumerate(words) if "bowl" in word]
  after = len(words) - bowl - 1
  assert words[-after:] == donor_words[-after:] and bowl > 0
  given = at(donors, Role.INSTRUCTION)
  kept = at(usual, Role.INSTRUCTION)[bowl : bowl + 1]
  wanted = np.concatenate([given[:bowl], kept, given[-after:]])
  assert_close(at(patched, Role.INSTRUCTION), wanted)
  # The last token lies further on in the donor.
  assert_close(at(patched, Role.NEWLINE), at(donors, Role.NEWLINE))
  assert (
    f"a frame has {len(words)} instruction tokens and its donor "
    f"{len(donor_words)}. Only {len(words) - 1} are replaced"
  ) in caplog.text


def test_each_frame_takes_its_own_part_of_a_stored_donor(policy):
  site = "prefix.resid_pre"
  others = [frame_of(AS_LONG, seed) for seed in (1, 2)]
  donors = vt.run(policy, others, capture=[site])
  patch = vt.patch(site, donors, layers=[0])
  patched = vt.run(policy, [frame_of(), frame_of()], patch, capture=[site])
  assert_close(patched.actions, donors.actions)
  with pytest.raises(UserError, match="The donor has 2 frames"):
    vt.run(policy, [frame_of()], patch)


def test_patched_attention_follows_the_keys_roles(policy):
  site = "action.attention"
  run = functools.partial(vt.run, policy, [frame_of()], capture=[site])
  usual, donors = run(), run(told(LONGER))
  patched = run(vt.patch(site, donors, layers=1, heads=2, denoising_steps=0))

  def on_last_token(out, head):
    is_last = out.key_roles[0] == Role.NEWLINE
    return out.activations[site][0, 0, 1, head][:, is_last]

  assert_close(on_last_token(patched, 2), on_last_token(donors, 2))
  assert_close(on_last_token(patched, 1), on_last_token(usual, 1))
  assert np.abs(on_last_token(donors, 2) - on_last_token(usual, 2)).max() > 1e-4


def test_a_knockout_acts_only_at_its_denoising_steps(policy):
  site = "action.attention"
  out = vt.run(
    policy, [frame_of()], "gen_no_image@denoise7-9@1", capture=[site]
  )
  is_image = np.isin(out.key_roles[0], list(vt.tokens.IMAGE))
  is_blind = ~out.activations[site][0][..., is_image].any(axis=(2, 3, 4))
  assert np.argwhere(is_blind).tolist() == [[7, 1], [8, 1], [9, 1]]


def test_a_patch_undoes_what_else_the_condition_does_even_under_guidance(
  policy,
):
  run = functools.partial(vt.run, policy, [frame_of()])
  restore = vt.patch("action.resid_post", "baseline", layers=[2])
  wanted = run().actions
  assert np.abs(run("gen_no_image+guidance=2").actions - wanted).max() > 1e-2
  assert_close(run(["gen_no_image+guidance=2", restore]).actions, wanted)


def test_sweeping_layers_heads_and_strengths_compiles_once(
  checkpoint, monkeypatch
):
  traces = families.watch_traces(monkeypatch)
  policy, site = toy.load_policy(checkpoint), "action.head_out"
  places = [(None, None, 1), ([0], [1], 1), ([1, 2], [0], 1), ([0], [1], -3)]
  actions = [
    vt.run(
      policy,
      [frame_of()],
      [
        vt.steer(site, np.ones(8), strength=size, layers=layers, heads=heads),
        vt.ablate("action.attention", layers=layers, heads=heads),
        vt.hook("action.mlp_out", lambda x: -x, layers=layers),
      ],
    ).actions.tobytes()
    for layers, heads, size in places
  ]
  assert len(traces) == 1
  assert len(set(actions)) == len(places)


def test_a_hook_whose_constant_has_changed_is_compiled_again(policy):
  scale = np.ones((), np.float32)
  hook = vt.hook("action.mlp_out", lambda x: scale * x, layers=[0])
  first = vt.run(policy, [frame_of()], hook)
  scale[...] = 0
  second = vt.run(policy, [frame_of()], hook)
  assert first.condition != second.condition
  assert np.abs(first.actions - second.actions).max() > 1e-3


EDITS = [
  vt.ablate("action.head_out"),
  vt.steer("prefix.resid_pre", np.ones(16)),
  vt.patch("prefix.resid_pre", "vision_only"),
  vt.hook("action.mlp_out", jnp.tanh),
  "gen_no_image@denoise0",
]


@pytest.mark.parametrize("condition", EDITS, ids=str)
def test_a_policy_without_sites_is_refused(policy, condition):
  class Wrapper:
    def __getattr__(self, name):
      return getattr(policy, name)

  with pytest.raises(UserError, match=r"only the built-in|declares no sites"):
    vt.run(Wrapper(), [frame_of()], condition)
