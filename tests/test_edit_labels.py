"""The labels and digests of edits of activations, and of times."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import toy
import vlatrace_jax as vt
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import code_digest
from vlatrace_jax.interventions import labels

UserError = vt.errors.UserError

RESID, HEADS = "prefix.resid_pre", "action.head_out"
FRAMES = vt.frames(toy.Suite(), count=3)


@pytest.fixture
def expand(policy):
  resources = base.Resources(
    policies={"toy": policy}, tasks=[(toy.Suite(), [0])], max_steps=17
  )
  return functools.partial(
    building.expand, stack=policy.description.stack, resources=resources
  )


@pytest.mark.parametrize(
  ("spec", "label"),
  [
    (vt.ablate(HEADS, layers=[2], heads=[0]), f"ablate={HEADS}@2w1h0"),
    (vt.ablate(HEADS, heads=[3, 1]), f"ablate={HEADS}@allh1h3"),
    (
      vt.ablate(RESID, layers=[0, 2], roles=["image", vt.tokens.Role.BOS]),
      f"ablate={RESID}:roles=image/bos@0_2",
    ),
    (
      vt.ablate(HEADS, denoising_steps=range(7, 10), during=range(5, 10)),
      f"ablate={HEADS}@steps5-9@denoise7-9",
    ),
    (
      vt.patch(RESID, ["action:main@1", "vision_only"], during="after_grasp"),
      f"patch={RESID}:from=[action:main@1+vision_only]@after_grasp",
    ),
    (
      ["prefill", vt.ablate(RESID), vt.ablate(HEADS, layers=range(2))],
      f"prefill@all+ablate={RESID}@all+ablate={HEADS}@0-1",
    ),
  ],
)
def test_an_objects_label_reads_back_as_the_same_condition(expand, spec, label):
  (made,), (read,) = expand([spec]), expand([label])
  assert (made.label, made.digest) == (label, read.digest)


def stored(seed):
  roles = np.array([[2] * 4 + [3] * 4 + [1, 5, 6]])
  values = np.random.default_rng(seed).random((1, 3, 11, 16), np.float32)
  return vt.Output(
    "baseline",
    actions=None,
    activations={RESID: values},
    roles=roles,
    tokens=roles.astype(str),
    action_roles=np.full((1, 10), 10),
    key_roles=np.append(roles, np.full((1, 10), 10), axis=1),
  )


def test_no_two_different_edits_share_a_digest_or_a_label(expand):
  ones = np.ones(16, np.float32)
  specs = [
    "baseline",
    *(
      f"gen_no_text{suffix}"
      for suffix in ("", "@0-1", "@denoise0", "@denoise1", "@steps5-")
    ),
    "gen_no_text@steps5-9",
    "gen_no_text@before_grasp",
    "gen_no_text@after_grasp",
    "gen_no_text@after_grasp+gen_no_text",
    "gen_no_text@after_grasp+prefill",
    "gen_no_text+prefill@after_grasp",
    "next_instruction",
    "instruction=open_it",
    "instruction=close_it",
    vt.steer(RESID, ones),
    vt.steer(RESID, np.append(ones[1:], np.nextafter(ones[0], 2))),
    vt.steer(RESID, ones, strength=-1),
    vt.steer(RESID, ones, layers=[1]),
    vt.steer(RESID, ones, roles="main"),
    vt.steer("prefix.resid_post", ones),
    vt.ablate(RESID),
    [vt.ablate(RESID), vt.steer(RESID, ones)],
    [vt.steer(RESID, ones), vt.ablate(RESID)],
    *(vt.ablate(HEADS, heads=head) for head in (0, 1)),
    *(
      vt.ablate(RESID, to=to, frames=frames)
      for to in ("mean", "resample")
      for frames in (FRAMES, FRAMES[:2])
    ),
    *(
      vt.patch(RESID, donor)
      for donor in (
        "baseline",
        "vision_only",
        "instruction=open_it",
        "instruction=close_it",
        vt.steer(RESID, ones),
        vt.steer(RESID, 2 * ones),
        stored(0),
        stored(1),
      )
    ),
    vt.hook(RESID, lambda x: 2 * x),
    vt.hook(RESID, lambda x: 3 * x),
  ]
  built = expand(specs)
  assert len({condition.digest for condition in built}) == len(specs)
  assert not {labels.UNKNOWN} & {
    kind for condition in built for kind in labels.kinds_in(condition.label)
  }


def test_an_edit_that_is_written_otherwise_shares_its_digest(expand):
  first, second = expand(
    [
      vt.steer(RESID, np.ones(16), strength=2, roles="image"),
      vt.steer(
        RESID, [2] * 16, layers=range(3), roles=["wrist", "main"], name="up"
      ),
    ]
  )
  assert (first.digest, second.label) == (second.digest, "up")


@dataclasses.dataclass
class Scaler:
  factor: float

  def __call__(self, x):
    return self.factor * x


def defined(source, **names):
  return eval(source, {"jnp": jnp, "jax": jax, **names})


def module_with(factor):
  module = types.ModuleType("settings")
  module.FACTOR = factor
  return module


@pytest.mark.parametrize(
  "make",
  [
    lambda n: defined(f"lambda x: {n} * x"),
    lambda n: defined(f"lambda x: jnp.{'sin' if n == 1 else 'cos'}(x)"),
    lambda n: defined("lambda x: N * x", N=n),
    lambda n: defined("lambda x: f(x)", f=defined("lambda x: N * x", N=n)),
    lambda n: defined("lambda x: jax.vmap(lambda row: N * row)(x)", N=n),
    lambda n: defined("lambda x: settings.FACTOR * x", settings=module_with(n)),
    lambda n: defined("lambda x: a[2500] * x", a=np.eye(1, 5000, 2499 + n)),
    lambda n: defined("lambda x: jax.random.normal(k)", k=jax.random.key(n)),
    lambda n: lambda x: n * x,
    lambda n: lambda x, factor=n: factor * x,
    lambda n: functools.partial(jnp.multiply, n),
    lambda n: jax.jit(lambda x: n * x),
    lambda n: jax.vmap(lambda x: n * x),
    lambda n: jax.nn.relu if n == 1 else jnp.tanh,
    Scaler,
    lambda n: Scaler(n).__call__,
  ],
)
def test_a_hooks_digest_follows_its_code_and_constants(make):
  first, again, other = (code_digest.digest(make(n)) for n in (1, 1, 2))
  assert first == again != other


def test_a_hook_that_cannot_be_looked_into_is_refused():
  generator = np.random.default_rng(0)
  with pytest.raises(UserError, match="uses a Generator"):
    code_digest.digest(lambda x: x + generator.random())


def test_windows_move_objects_and_keep_times(expand):
  swept = expand(
    [vt.ablate(HEADS, name="mute"), "gen_no_text@after_grasp"], windows=[1]
  )
  assert [labels.curve_point(condition.label) for condition in swept] == [
    (series, layer, 1)
    for series in ("mute", "gen_no_text@after_grasp")
    for layer in range(3)
  ]
  assert len({condition.digest for condition in swept}) == 6


def test_a_time_applies_to_its_own_term_alone(expand):
  (timed,) = expand(["prefill+gen_no_text@steps5-9@after_grasp"])
  wanted = [one.digest for one in expand(["prefill", "prefill+gen_no_text"])]
  moments = [(4, True), (5, True), (9, True), (10, True), (5, False)]
  found = [wanted.index(timed.at(*moment).digest) for moment in moments]
  assert found == [0, 1, 1, 0, 0]
  assert len(timed.phases) == 2


@pytest.mark.parametrize(
  ("spec", "message"),
  [
    ("ablate=action.head", "Did you mean 'action.head_out'"),
    (f"ablate={HEADS}:to=one", "Unknown replacement"),
    (f"ablate={HEADS}:role=image", "Did you mean 'roles'"),
    (f"ablate={HEADS}:roles=image", "has no image tokens"),
    (f"ablate={HEADS}:to=mean", "needs frames"),
    (f"ablate={HEADS}@1-3", "layer=3 .* from 0 to 2"),
    (f"ablate={HEADS}@1h4", "head=4 .* from 0 to 3"),
    (f"ablate={RESID}@1h0", "has no heads"),
    (f"steer={RESID}", "needs a vector"),
    (f"steer={RESID}:vector=absent.npy", "cannot be read"),
    (f"steer={RESID}:vector=a.npy:strength=nan", "strength=nan"),
    (vt.steer(RESID, [1.0]), r"give one of shape \(16,\)"),
    (f"patch={RESID}", "needs a donor"),
    (f"patch={RESID}:from=guidance=2", "needs a further pass"),
    (f"patch={RESID}:from=prefill+patch={HEADS}:from=baseline", "two differ"),
    (f"patch={RESID}:from=baseline@denoise0", "computed once"),
    (f"hook={RESID}:function=f_12345678", "cannot hold a hook"),
    ("prefill@denoise0", "computed once"),
    ("gen_no_text@denoise10", "denoising step=10 .* from 0 to 9"),
    ("gen_no_text@steps1-4", "called every 5 steps"),
    ("gen_no_text@steps20-", "from step 0 to step 15"),
    ("gen_no_text@steps9-5", "is empty"),
    ("gen_no_text@2-1", "is empty"),
    ("gen_no_text@grasp", "not a place"),
    ("gen_no_text@after_grasp@before_grasp", "Keep one"),
    ("arm_black@denoise0", "does not act inside the network"),
    ("edit=mug@after_grasp", "whole episode's task"),
    ("vision_only+next_instruction", "Leave one of them out"),
  ],
)
def test_bad_conditions(expand, spec, message):
  with pytest.raises(UserError, match=message):
    expand([spec])


@pytest.mark.parametrize(
  ("call", "message"),
  [
    (lambda: vt.ablate(HEADS, layers=[]), "layers is empty"),
    (lambda: vt.ablate(HEADS, layers=[-1]), "layers=-1"),
    (lambda: vt.ablate(HEADS, roles=[]), "names no role"),
    (lambda: vt.ablate(HEADS, during="later"), "no part of an episode"),
    (lambda: vt.ablate(HEADS, name="a@1"), "cannot name"),
    (lambda: vt.ablate(HEADS, frames=FRAMES), "takes no frames"),
    (lambda: vt.ablate("action.attention", to="mean"), "has no mean"),
    (lambda: vt.steer(RESID, [np.nan]), "NaN"),
    (lambda: vt.patch(HEADS, stored(0)), "did not capture"),
    (lambda: vt.patch(HEADS, np.ones(3)), "The donor is a ndarray"),
    (lambda: vt.hook(HEADS, 2), "function is a int"),
  ],
)
def test_bad_arguments(call, message):
  with pytest.raises(UserError, match=message):
    call()
