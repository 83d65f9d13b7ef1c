"""Touch, faithful and biased scores, the language controls and guidance."""

import random

import mujoco
import numpy as np
import pytest

from tests import cases
from tests import families
from tests import scripted
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sweep
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import contact
from vlatrace_jax.envs.tabletop import expert
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.envs.tabletop import starts
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.models.openvla import images as images_lib
from vlatrace_jax.probes import counterfactuals
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime.rollout import slots


def test_the_tabletops_touch_is_mujocos():
  rng, noise = random.Random(0), np.random.default_rng(0)
  world = envs.load("tabletop_goal").open([0], physics="mujoco", slots=40)
  for slot in range(40):
    task = catalog.random_task(rng)
    world.place(slot, starts.draw(task.layout, rng), task.brief)
  model, owners = scene.model(), scene.instance_of_geom()
  data, gripper = mujoco.MjData(model), scene.INSTANCES.index("gripper")
  ours, theirs = [], []
  for _ in range(25):
    actions = expert.act(world.state.configuration, world.state.goal)
    actions[20:, :6] += noise.normal(0, 0.6, (20, 6))  # They knock things over.
    world.step(actions[:, None], np.ones(40))
    ours += list(contact.touching(world.qpos))
    for data.qpos[:] in world.qpos:
      mujoco.mj_forward(model, data)
      pairs = owners[data.contact.geom]
      met = pairs[(pairs == gripper).any(axis=1)]
      theirs.append([scene.INSTANCES.index(it) in met for it in scene.OBJECTS])
  ours, theirs = np.array(ours), np.array(theirs)
  assert theirs.sum(axis=0).min() > 20 and (ours >= theirs).all()
  assert (ours & theirs).sum() / ours.sum() > 0.9


def scores(results):
  table = results.tables["counterfactual"].query("task == 'all'")
  return table[list(counterfactuals.MEASURES)].to_numpy().tolist()


@pytest.mark.parametrize(
  "physics",
  [
    "mujoco",
    cases.lengthy("mjx"),
  ],
)
def test_obeying_is_faithful_and_repeating_is_biased(
  tmp_path, monkeypatch, physics
):
  suite = envs.load("tabletop_cf")
  given = {"conditions": ["baseline"], "trials": 4, "batch_size": 52}
  for goal, expected in enumerate([[1, 0, 1, 0], [0, 1, 0, 1]]):
    scripted.on_the_tabletop(
      monkeypatch, lambda it, at=goal: suite.brief(it.task).goals[at].predicates
    )
    folder = tmp_path / str(goal)
    results = sweep.run(
      models.load(), suite, physics=physics, output_dir=folder, **given
    )
    assert scores(results) == [expected]
    assert results.summary["rate"].tolist() == [1 - goal]
    assert (results.episodes["steps"] < suite.max_steps).all()

  monkeypatch.setattr(slots, "Slots", None)  # Rescoring plays nothing.
  labels = tmp_path / "labels.csv"
  labels.write_text(
    "Suite;Task;Faithful;Biased\ntabletop_cf;0;On cube_1 plate;\n"
  )
  given |= {"output_dir": folder, "labels": labels}
  rescored = sweep.run(models.load(), suite, **given)
  assert (
    scores(rescored) == scores(sweep.read(folder)) == [[0.2, 0.8, 0.2, 0.8]]
  )
  labels.write_text("suite,task,faithful,biased\ntabletop_cf,0,on ball mat,\n")
  with pytest.raises(errors.UserError, match=r"line 2 .* Unknown predicate"):
    sweep.run(models.load(), suite, **given)


@pytest.fixture(scope="module", params=["pi05", *families.WRITERS])
def pair(request, tmp_path_factory):
  """Two checkpoints of a family. X-VLA's and OFT's are one, opened twice."""
  root = tmp_path_factory.mktemp("pair")
  if request.param == "pi05":
    return [
      toy.load_policy(toy.write_checkpoint(root / it, int(it))) for it in "01"
    ]
  if request.param == "openvla":
    return [
      models.load(families.write_openvla(root / it, seed=int(it)))
      for it in "01"
    ]
  folder = families.WRITERS[request.param](root / "0")
  return [models.load(folder), models.load(folder)]


def test_guidance_runs_from_the_policy_without_language_to_the_plain_one(pair):
  policy, guide = (policy_lib.for_suite(one, "libero_spatial") for one in pair)
  actor = acting.Actor(policy, 1, second_policy=guide)
  plain, free = families.query(policy), families.query(policy, "vision_only")
  resources = base.Resources(
    policies={"libero_spatial": policy}, second_policy=guide
  )
  labels = [f"guidance{va}={weight}" for va in ("", "_va") for weight in "102"]
  guided = [
    plain.replace(condition=condition)
    for condition in building.expand(
      labels, policy.description.stack, resources=resources
    )
  ]
  usual, deaf, one, zero, two, *with_guide = actor.act([plain, free, *guided])
  np.testing.assert_array_equal(one, usual)
  np.testing.assert_array_equal(zero, deaf)
  np.testing.assert_array_equal(with_guide[0], usual)
  np.testing.assert_array_equal(
    with_guide[1], actor._second_actor.act([free])[0]
  )
  assert (usual != deaf).any()
  if policy.description.family != "openvla":  # Which mixes logits instead.
    np.testing.assert_allclose(two[:, :3], (2 * usual - deaf)[:, :3], atol=1e-4)

  blind = families.query(policy, "language_only")
  other_pictures = families.query(policy, "language_only", seed=1)
  other_words = families.query(policy, "language_only", "turn on the stove")
  first, same, other = actor.act([blind, other_pictures, other_words])
  np.testing.assert_array_equal(first, same)
  assert (first != other).any()


def test_guided_episodes_at_one_and_zero_are_the_controls(tmp_path):
  labels = ["baseline", "guidance=1", "vision_only", "guidance=0"]
  given = {"trials": 1, "tasks": [0], "max_steps": 12, "report": False}
  given |= {"output_dir": tmp_path, "suites": envs.load("tabletop_cf")}
  hands = sweep.run(models.load(), conditions=labels, **given).episodes[
    "hand_x"
  ]
  assert hands[0] == hands[1] != hands[2] == hands[3]
  for guide, message in [(None, "need each other"), ("openvla-tiny", "family")]:
    with pytest.raises(errors.UserError, match=message):
      sweep.run(
        models.load(),
        conditions=["guidance_va=2"],
        guide=guide and models.load(guide),
        **given,
      )


def test_oft_follows_libero_cfs_recipe(tmp_path, monkeypatch):
  policy = models.load(families.write_oft(tmp_path / "libero-spatial"))
  usual, theirs = (
    policy.for_suite(it).description.suite_settings
    for it in ("libero_spatial", "libero_cf_ood")
  )
  assert theirs == usual | {"resize": "bilinear"}
  pattern = models.load(f"{tmp_path}/libero-{{suite}}")
  chosen = pattern.for_suite("libero_cf_spatial_focused")
  monkeypatch.setattr(images_lib, "through_jpeg", None)
  monkeypatch.setattr(images_lib, "resize", None)
  assert families.prepare(
    chosen, families.query(chosen).frame
  ).images.shape == (2, 8, 8, 3)
