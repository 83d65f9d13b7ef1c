"""New kinds of intervention: their digests, and every place that runs them."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests import clients
from tests import dimming
from tests import families
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import sweep
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.interventions import editing
from vlatrace_jax.interventions import kinds
from vlatrace_jax.interventions import knockouts
from vlatrace_jax.interventions import labels
from vlatrace_jax.interventions import masking
from vlatrace_jax.probes.screening import screen
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server
from vlatrace_jax.storage import store

SHORT = {"tasks": [0], "trials": 1, "max_steps": 8, "physics": "mujoco"}


@pytest.fixture
def listed(monkeypatch):
  """The one line that a new kind adds to the list."""
  monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, dimming.Dimming])


@pytest.fixture(scope="module")
def tiny():
  return models.load("pi05-tiny")


@pytest.fixture
def stack(policy):
  return policy.description.stack


@pytest.mark.usefixtures("listed")
def test_a_new_kind_runs_in_a_sweep_and_is_reported(tiny, tmp_path):
  asked = ["baseline", "dim=1", "dim=0.2", "dim=0.2+target_black"]
  suite = envs.load("tabletop_goal")

  results = sweep.run(
    tiny, suite, conditions=asked, output_dir=tmp_path, **SHORT
  )

  hands = results.episodes.set_index("condition")["hand_x"]
  assert hands["dim=1"] == hands["baseline"]
  assert len(set(hands[asked[1:]])) == 3
  assert len(set(store.read(tmp_path).manifest.conditions.values())) == 4
  table = results.shown["interventions"]
  assert [row[0] for row in table.rows[1:]] == asked
  assert "Other interventions" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("listed")
def test_a_new_kind_is_served(policy):
  def served_actions(label, images):
    observation = {
      "observation/image": images[0],
      "observation/wrist_image": images[1],
      "observation/state": np.zeros(8),
      "prompt": "open the drawer",
    }
    with server.openpi(adapters.adapt(policy), label, clients.LOCAL) as served:
      return clients.Openpi(served).ask(observation)["actions"]

  images = clients.pictures()
  dimmed = served_actions("dim=0.5", images)

  np.testing.assert_array_equal(dimmed, served_actions("baseline", images // 2))
  assert (dimmed != served_actions("baseline", images)).any()


@pytest.mark.usefixtures("listed")
def test_a_new_kind_is_screened(tiny, tmp_path):
  options = {"windows": ["all"], "heads": ["all"], "frames": 2, **SHORT}
  options |= {"suite": envs.load("tabletop_goal"), "output_dir": tmp_path}
  options["conditions"] = ["dim=1", "dim=0.2", "gen_no_text@0"]

  ranking = screen.run(tiny, methods=["exact"], **options)

  change = ranking.set_index("condition")["open_loop_exact"]
  assert change["dim=1"] == 0 < change["gen_no_text@0"] < change["dim=0.2"]
  with pytest.raises(errors.UserError, match="no gradient to rank by"):
    screen.run(tiny, methods=["gradient"], **options)


@pytest.mark.parametrize(
  "label", ["target_black", "edit=ball", "guidance_va=2"]
)
def test_a_screen_refuses_what_needs_more_than_a_frame(label):
  with pytest.raises(errors.UserError, match="cannot be screened: it needs"):
    screen.run(None, None, conditions=[label], output_dir="unused")


def test_an_object_is_run_and_reported_without_being_listed(tiny, tmp_path):
  asked = ["baseline", [dimming.Dimming(0.2), "gen_no_text@1"]]
  suite = envs.load("tabletop_goal")

  sweep.run(
    tiny, suite, conditions=asked, output_dir=tmp_path, report=False, **SHORT
  )

  episodes = sweep.read(tmp_path).episodes
  assert (
    episodes["condition"]
    .str.fullmatch(r"baseline|dim_[0-9a-f]{8}\+gen_no_text@1")
    .all()
  )
  assert episodes["hand_x"].nunique() == 2
  assert labels.kinds_in(episodes["condition"][1]) == {labels.UNKNOWN}


@dataclasses.dataclass(frozen=True, eq=False)
class Anything(base.Intervention):
  value: object = None
  name: str | None = None

  @property
  def label(self):
    return self.name

  def identity(self):
    return self.value


class AnythingElse(Anything):
  pass


class MoreThanAKnockout(knockouts.AttentionKnockout):
  pass


class MoreThanAMask(masking.VisualMask):
  pass


def test_no_two_different_conditions_share_a_digest(stack):
  values = [None, False, 0, 0.0, "", [], {}, 1, [1], np.zeros(2), np.ones(2)]
  values += [np.zeros((1, 2)), np.zeros(2, np.int64), np.arange(5000)]
  values.append(np.where(np.arange(5000) == 2500, 0, np.arange(5000)))
  objects = [
    kind(value) for kind in (Anything, AnythingElse) for value in values
  ]
  objects += [MoreThanAKnockout("baseline"), MoreThanAMask("arm", "black")]
  beside = ["baseline", "gen_no_text", "arm_black", "guidance=2", "vision_only"]
  specs = [*beside, *map(list, itertools.product(beside, objects))]
  specs += [
    [first, second] for first, second in itertools.permutations(objects[:3], 2)
  ]
  specs.append([objects[0], "arm_black"])

  digests = [building.parse(spec, stack).digest for spec in specs]

  assert len(set(digests)) == len(specs)


def test_the_same_effect_has_the_same_digest_however_it_is_written(stack):
  specs = [
    ["gen_no_text+arm_black", Anything(np.ones(3))],
    ["arm_black", Anything(np.ones(3), name="ones"), "gen_no_text@all"],
    [
      masking.VisualMask("arm", "black"),
      "gen_no_text+arm_black",
      Anything(np.ones(3)),
    ],
  ]
  assert len({building.parse(spec, stack).digest for spec in specs}) == 1


def test_the_label_of_a_list_reads_back_as_the_same_condition(stack):
  condition = building.parse(["prefill", "arm_black", "gen_no_text@1"], stack)
  assert building.parse(condition.label, stack).digest == condition.digest


class ForgetsItsNeed(Anything):
  def on_task(self, task, start):
    return task


@pytest.mark.parametrize(
  ("specs", "message"),
  [
    ([3], "is not a condition"),
    ([Anything(print)], "identity of Anything holds a"),
    ([Anything(name="a+b")], "cannot name an intervention"),
    ([Anything(name="baseline")], "label of another condition"),
    ([Anything(name="arm_black")], "label of another condition"),
    ([Anything(1, "a"), Anything(2, "a")], "Two different conditions"),
    ([ForgetsItsNeed()], "must include Need.EDITABLE_TASK"),
  ],
)
def test_bad_objects(stack, specs, message):
  with pytest.raises(errors.UserError, match=message):
    building.expand(specs, stack)


class ZeroesASite(Anything):
  def on_forward(self, hooks):
    return hooks.with_edit(sites.Edit("action.mlp_out", keep=0.0))


class BlocksTokens(Anything):
  def on_forward(self, hooks):
    return hooks.replace(blocked_tokens=np.ones((1, 1, 1), bool))


def test_hooks_that_a_policy_might_ignore_are_refused(policy, stack):
  bare = dataclasses.make_dataclass("Bare", ["description"])(
    dataclasses.replace(policy.description, sites=())
  )
  resources = base.Resources(policies={"": bare})
  with pytest.raises(errors.UserError, match="declares no sites"):
    building.parse(ZeroesASite(), stack, resources)
  with pytest.raises(errors.UserError, match="blocks single tokens"):
    building.parse(BlocksTokens(), stack, resources)


@dataclasses.dataclass(frozen=True)
class SkipsMlps(base.Intervention):
  """Ablates the action queries' MLPs in some layers."""

  syntax = ("no_mlp",)
  has_layers = True

  place: base.Place = dataclasses.field(default_factory=base.Place)
  selected: tuple[bool, ...] = ()

  @classmethod
  def parse(cls, term):
    return cls() if term == "no_mlp" else None

  def at(self, place):
    return dataclasses.replace(self, place=place)

  def bind(self, stack, resources):
    layers = self.place.layers(stack.depth)
    selected = tuple(layer in layers for layer in range(stack.depth))
    return dataclasses.replace(self, selected=selected)

  def identity(self):
    return self.selected

  def on_forward(self, hooks):
    where = np.array(self.selected)[:, None, None]
    return hooks.with_edit(sites.Edit("action.mlp_out", keep=0.0, where=where))


def test_a_new_kind_is_swept_over_layers_in_one_program(
  policy, stack, monkeypatch
):
  monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, SkipsMlps])
  traces = families.watch_traces(monkeypatch)
  swept = building.expand(["no_mlp"], stack, windows=[1])
  query = families.query(policy).replace(capture=("action.mlp_out",))

  outputs = acting.Actor(policy, 1).run(
    [query.replace(condition=one) for one in swept]
  )

  assert len(traces) == 1
  assert len({condition.digest for condition in swept}) == stack.depth
  for layer, output in enumerate(outputs):
    assert labels.curve_point(swept[layer].label) == ("no_mlp", layer, 1)
    is_zero = ~output.activations["action.mlp_out"].any(axis=(0, 2, 3))
    assert np.flatnonzero(is_zero).tolist() == [layer]


def _decode_the_second_pass(policy, first, second, noise, weight):
  context, _ = policy_lib.encode(policy, *second)
  return policy_lib.decode(policy, first.weights, context, noise, first.hooks)


class TakesAnotherPrefix(Anything):
  needs = frozenset({base.Need.SECOND_PASS})

  def second_pass(self, frame, hooks, capabilities):
    donor = frame.replace(instruction=self.value)
    return base.SecondPass(donor, hooks, joint=_decode_the_second_pass)


def test_a_kind_can_run_two_passes_in_one_program(policy, stack):
  text = "turn on the stove"
  plain, donor = families.query(policy), families.query(policy, text=text)
  patched = plain.replace(
    condition=building.parse(TakesAnotherPrefix(text), stack)
  )

  own, donors, found = acting.Actor(policy, 1).act([plain, donor, patched])

  np.testing.assert_allclose(found, donors, atol=1e-5)
  assert np.abs(found - own).max() > 1e-3
  with pytest.raises(errors.UserError, match="more than one second pass"):
    labels.check([["guidance=2", TakesAnotherPrefix(text)]])


def test_given_noise_takes_the_place_of_the_seeds(policy):
  seeded = families.query(policy)
  drawn = np.asarray(
    querying.noise(seeded.noise_seed, policy.description.noise_shape)
  )
  queries = [seeded, seeded.replace(noise=drawn), seeded.replace(noise=-drawn)]

  usual, same, other = acting.Actor(policy, 1).run(queries)

  np.testing.assert_allclose(same.actions, usual.actions, atol=1e-5)
  assert np.abs(other.actions - usual.actions).max() > 1e-2


def test_a_new_field_of_a_change_alters_an_edits_digest_only_where_it_is_set():
  @dataclasses.dataclass(frozen=True)
  class LaterChange(task_lib.Change):
    turn: float = 0.0

  row = next(row for row in edit_lists.read_or_built_in(None) if row.change)

  def digest(**later):
    change = LaterChange(**dataclasses.asdict(row.change), **later)
    return editing.digest([dataclasses.replace(row, change=change)], row.id)

  assert digest() == editing.digest([row], row.id) != digest(turn=1.0)
