"""Policies that ignore knockouts are refused, and every fault is named."""

import copy
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import families
from tests import own
from tests import toy
from vlatrace_jax import conformance
from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sweep
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import gate
from vlatrace_jax.conformance import knockout_parts
from vlatrace_jax.conformance import test_inputs
from vlatrace_jax.interventions import building
from vlatrace_jax.plugins import policies
from vlatrace_jax.plugins import suites
from vlatrace_jax.probes.screening import screen
from vlatrace_jax.tokens import Role

STACK = own.Policy.description.stack
IS_ACTION = (np.arange(len(Role)) == Role.ACTION)[:, None]
lengthy = [pytest.mark.slow, pytest.mark.lengthy]


def samples():
  return calling.first_frames(
    suites.complete(own.Suite()), [0, 1], ["main"], "own"
  )


def require(policy, *labels, **use):
  parsed = [building.parse(it, policy.description.stack) for it in labels]
  gate.require(policy, parsed, samples, **use)


def spread(blocked, axis):
  return jnp.broadcast_to(blocked.any(axis, keepdims=True), blocked.shape)


class Faulty(own.Policy):
  """Every fault shares one program: which one acts is in the weights."""

  FAULTS = {  # noqa: RUF012
    "none": lambda it: it,
    "all": jnp.zeros_like,
    "prefill": lambda it: it & IS_ACTION,
    "generation": lambda it: it & ~IS_ACTION,
    "layers": lambda it: spread(it, 0),
    "last layer": lambda it: it.at[-1].set(False),
    "layers reversed": lambda it: it[::-1],
    "layers shifted": lambda it: jnp.roll(it, 1, axis=0),
    "heads": lambda it: spread(it, 1),
    "first head": lambda it: it.at[:, 1:].set(False),
    "keys": lambda it: spread(it, 3),
    "transposed": lambda it: it.swapaxes(2, 3),
    "image queries": lambda it: it.at[:, :, Role.MAIN_IMAGE].set(False),
  }

  def __init__(self, fault="none"):
    super().__init__()
    self.weights["fault"] = np.int32(list(self.FAULTS).index(fault))

  def decode(self, weights, context, noise, knockout):
    altered = jnp.stack([it(knockout.blocked) for it in self.FAULTS.values()])
    knockout = dataclasses.replace(knockout, blocked=altered[weights["fault"]])
    return super().decode(weights, context, noise, knockout)


PROGRAMS = calling.Programs(Faulty())


@pytest.fixture
def one_program(monkeypatch):
  monkeypatch.setattr(calling, "Programs", lambda _: PROGRAMS)


@pytest.mark.parametrize(
  ("fault", "refused", "message", "honest"),
  [
    ("all", "gen_no_image", "it changes nothing", "gen_no_structure"),
    ("prefill", "prefill+gen_no_text", "prefill part", "gen_no_image"),
    ("generation", "prefill+gen_no_text", "generation part", "prefill"),
    ("layers", "gen_no_text@1", "same as blocking all layers", "gen_no_text"),
    ("last layer", "gen_no_text", "layer 2 changes nothing", "baseline"),
    ("last layer", "gen_no_text@2w3", "layer 2 changes nothing", "baseline"),
    ("layers reversed", "prefill@0", "changes nothing", "prefill"),
    ("layers reversed", "prefill@2", "numbered otherwise", "prefill"),
    ("layers shifted", "gen_no_text@0", "numbered otherwise", "gen_no_text"),
    ("heads", "prefill@allh1", "same as blocking all heads", "prefill@1"),
    ("first head", "gen_no_image", "head 1 changes nothing", "baseline"),
    ("keys", "gen_no_image", "blocks action:instruction too", "baseline"),
    ("transposed", "gen_no_text", "it changes nothing", "prefill"),
    ("image queries", "prefill", "main_image:instruction", "prefill_no_image"),
    ("prefill", "language_only", "prefill part", "gen_no_text@1w1h0"),
  ],
)
def test_only_the_labels_that_a_policy_would_falsify_are_refused(
  fault, refused, message, honest, one_program
):
  require(Faulty(fault), honest)
  with pytest.raises(errors.UserError, match=message) as raised:
    require(Faulty(fault), honest, refused)
  assert f"does not carry out {refused}:" in str(raised.value)


def test_an_honest_policy_passes_even_with_a_silent_head(one_program):
  labels = [
    "prefill",
    "gen_no_image",
    "gen_no_structure",
    "prefill+gen_no_text",
  ]
  every = building.expand(labels, STACK, ["all", 1, 3], ["all", 0, 1])
  policy = Faulty()
  policy.weights["layers"][1, 3, : own.WIDTH // 2] = 0
  require(policy, "prefill@2", "language_only", *(it.label for it in every))


def test_knockouts_differ_in_effect_exactly_when_actions_do(one_program):
  panel = test_inputs.TestInputs(policies.complete(Faulty()), samples())
  rng, edges, drawn = np.random.default_rng(0), sorted(own.EDGES), []
  for share in [0.02, 0.05, 0.9, 0.97] * 15:
    made = knockout.none(STACK)
    for edge in edges:
      made.blocked[(..., *edge)] = rng.random((own.DEPTH, own.HEADS)) < share
    drawn.append(knockout_parts.take_apart(made, STACK))
    assert (
      knockout_parts.put_together(drawn[-1], STACK).digest() == made.digest()
    )
  verdicts = {
    (
      panel.must_differ(*pair),
      panel.with_own_weights[0].tells_apart(panel.programs.plain, *pair),
    )
    for pair in itertools.combinations(set(drawn), 2)
  }
  assert verdicts == {(True, True), (False, False)}


def test_sweeps_and_screens_refuse_before_they_write(one_program, tmp_path):
  given = {"conditions": ["prefill"], "output_dir": tmp_path / "run"}
  for run in (sweep.run, screen.run):
    with pytest.raises(errors.UserError, match="does not carry out prefill"):
      run(Faulty("prefill"), own.Suite(), trials=1, **given)
  given["conditions"] = ["prefill+guidance_va=2"]
  with pytest.raises(errors.UserError, match="does not carry out prefill"):
    sweep.run(Faulty(), own.Suite(), guide=Faulty("all"), **given)
  assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_attention_tap_shows_a_knockout_in_the_wrong_layer():
  with pytest.raises(errors.UserError, match="in layer 0, its action queries"):
    turned = own.Tapped(lambda it: jnp.where(IS_ACTION, it[::-1], it))
    require(turned, "gen_no_text@0")


@pytest.mark.slow
def test_a_knockout_that_only_weakens_attention_is_refused():
  with pytest.raises(errors.UserError, match="they still move its actions"):
    require(own.Policy(lambda it: 0.9 * it), "gen_no_image")
  declared = own.Policy(lambda it: 0.9 * it, pictures_bypass_attention=True)
  require(declared, "gen_no_image")
  with pytest.raises(errors.UserError, match="Leave out this condition"):
    require(declared, "language_only")


class Binned(own.Tapped):
  def run(self, *arguments):
    actions, record = super().run(*arguments)
    return jnp.round(actions), record


class Early(own.Policy):
  def encode(self, weights, inputs, knockout):
    return (super().encode(weights, inputs, knockout)[0], knockout), {}

  def decode(self, weights, context, noise, knockout):
    return super().decode(weights, context[0], noise, context[1])


class Disturbed(own.Tapped):
  def decode(self, weights, context, noise, knockout, taps=None):
    return self.run(weights, context, noise + bool(taps), knockout)


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_screens_shortcuts_are_tried_too():
  require(own.Policy(), "gen_no_text", screen=["exact", "gradient"])
  with pytest.raises(errors.UserError, match=r"no gradient.*--methods=exact"):
    require(own.Policy(lambda it: it > 0), "gen_no_text", screen=["gradient"])
  with pytest.raises(errors.UserError, match="actions_after_prefix"):
    require(Early(actions_after_prefix=True), "gen_no_text", screen=["exact"])


class Wrapper:
  def __init__(self, inner):
    self._inner = inner

  def __getattr__(self, name):
    return getattr(self._inner, name)


class Rewrapper(Wrapper):
  def for_suite(self, suite):
    return type(self)(policy_lib.for_suite(self._inner, suite))


def test_only_our_families_as_they_are_go_unchecked(policy, monkeypatch):
  monkeypatch.setattr(test_inputs, "TestInputs", None)
  require(policy, "gen_no_image")
  patched, derived = copy.copy(policy), copy.copy(policy)
  patched.decode = lambda *given: policy.decode(*given)
  derived.__class__ = type("Derived", (type(policy),), {})
  for other in (patched, derived, Wrapper(policy)):
    assert not policies.is_built_in(other)
    assert policies.complete(other).digest != policy.digest
  vouching = type("Vouching", (Wrapper,), {"digest": policy.digest})
  assert policies.complete(vouching(policy)).digest == policy.digest
  with pytest.raises(errors.UserError, match="run in its place"):
    policies.complete(Wrapper(Rewrapper(policy)))


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["pi05", *families.WRITERS])
def test_each_family_passes_wrapped_unless_it_drops_the_prefill(
  family, policy, tmp_path
):
  class Forgetful(Rewrapper):
    def encode(self, weights, inputs, knockout, **taps):
      late = jax.tree.map(lambda it: it & IS_ACTION, knockout)
      return self._inner.encode(weights, inputs, late, **taps)

  if family != "pi05":
    policy = models.load(families.WRITERS[family](tmp_path))
  stack = policy.description.stack
  labels = ["prefill", "gen_no_text", "language_only"]
  every = building.expand(labels, stack, ["all", 1], ["all", 1])
  gate.require(Rewrapper(policy).for_suite("libero_spatial"), every)
  with pytest.raises(errors.UserError, match="does not carry out prefill"):
    gate.require(Forgetful(policy).for_suite("libero_spatial"), every)


@pytest.mark.slow
@pytest.mark.lengthy
def test_our_own_model_and_worlds_pass_the_check():
  assert conformance.check(models.load(), envs.load("tabletop_goal")) == []
  assert conformance.check(suite=toy.Suite()) == []


def with_method(base, name, change):
  def method(self, *arguments, **named):
    usual = getattr(base, name)
    return change(self, usual(self, *arguments, **named), *arguments)

  return type("Changed", (base,), {name: method})


def changed_policy(name, change):
  return with_method(own.Policy, name, change)()


def said(found):
  return "\n".join(map(str, found))


@pytest.mark.parametrize(
  ("policy", "messages"),
  [
    (object(), ["description", "weights", "prepare", "encode", "decode"]),
    (
      own.Policy(cameras="main", replan_steps=0, settings={"seed": 1}),
      ["description.cameras", "description.replan_steps", "without the keys"],
    ),
    (own.Policy(replan_steps=3), ["Its actions are float32[2, 3]"]),
    (own.Policy(lambda it: it if it.any() else ~it), ["no Python `if`"]),
    (changed_policy("decode", lambda _, it, *a: it[0]), ["not a pair"]),
    (changed_policy("prepare", lambda _, it, *a: [*it]), ["`policy.Inputs`"]),
    (
      changed_policy("prepare", lambda _, it, *a: it._replace(text_roles=[5])),
      ["two integer arrays"],
    ),
    pytest.param(
      changed_policy(
        "prepare", lambda _, it, *a: it._replace(state=np.random.rand(2))
      ),
      ["other inputs the second time"],
      marks=lengthy,
    ),
    pytest.param(
      changed_policy(
        "decode", lambda _, it, *a: (it[0] + np.random.rand(), {})
      ),
      ["compiled anew"],
      marks=lengthy,
    ),
    pytest.param(Disturbed(), ["actions change with taps"], marks=lengthy),
    pytest.param(
      own.Policy(direct_image_size=4), ["DirectPolicy"], marks=lengthy
    ),
    pytest.param(
      own.Policy(lambda it: spread(it & IS_ACTION, 1)),
      ["carry out prefill", "same as blocking all heads"],
      marks=lengthy,
    ),
    pytest.param(Binned(), [], marks=lengthy),
  ],
)
def test_the_check_names_a_policys_faults(policy, messages):
  found = said(conformance.check(policy, own.Suite(), action_width=3))
  assert all(it in found for it in messages), found
  assert bool(found) == bool(messages) and "world." not in found


class Masked(own.World):
  instances = ("background", "ball")
  turn = staticmethod(lambda masks: masks)

  def observe(self, slots, cameras, *, masks=False):
    seen = super().observe(slots, cameras)
    ball = np.zeros(seen.images.shape[:-1], int)
    ball[..., 0, 1] = 1
    images = (seen.images // 32 + 200 * ball[..., None]).astype(np.uint8)
    return env.Observation(images, seen.state, self.turn(ball))


def masked(turn):
  return type("Turned", (Masked,), {"turn": staticmethod(turn)})


def world(name, change):
  return with_method(own.World, name, change)


def nudged(amount):
  def change(self, result, *arguments):
    self.hand += amount(self, *arguments)
    return result

  return change


@pytest.mark.parametrize(
  ("opener", "message"),
  [
    (own.World, ""),
    (Masked, ""),
    (lambda slots: object(), "world.observe: object has none"),
    (masked(lambda it: it[:, :, ::-1]), "flipped upside down"),
    (masked(lambda it: it + 1), "there are 2 instances"),
    (masked(lambda it: None), "`masks` is NoneType"),
    (
      world("observe", lambda _, it, *a: it._replace(images=it.images / 255)),
      "Return uint8",
    ),
    (
      world(
        "observe", lambda s, _, at, *a: own.World.observe(s, sorted(at), *a)
      ),
      "in their order",
    ),
    (
      world("step", lambda _, it, *a: it._replace(success=1 * it.success)),
      "Return booleans",
    ),
    (
      world("step", lambda _, it, *a: it._replace(steps=it.steps * 0 + 4)),
      "Execute `counts[slot]` actions",
    ),
    (
      world("step", lambda _, it, *a: it._replace(success=it.steps > 0)),
      "succeeds at once",
    ),
    (world("step", nudged(lambda *_: 0.01)), "count is 0 moves"),
    (
      world(
        "step",
        nudged(lambda _, a, n: (n > 0)[:, None] * np.nan_to_num(a[:, -1])),
      ),
      "beyond the count",
    ),
    (
      world("step", nudged(lambda _, a, n: n[:, None] * np.random.rand() / 99)),
      "differently the second time",
    ),
    (
      world("step", nudged(lambda _, a, n: n[:, None] * n.sum() / 999)),
      "depends on what the other slots do",
    ),
    (world("reset", nudged(lambda *_: np.random.rand())), "start differently"),
    (world("reset", lambda s, _, slot, *a: s.hand[slot].fill(0)), "look alike"),
  ],
)
def test_the_check_names_a_worlds_faults(opener, message):
  found = said(conformance.check(suite=own.Suite(opener), action_width=3))
  assert message in found and bool(found) == bool(message), found
