"""The tabletop's tasks, starts, physics and goals."""

import itertools
import random

import jax
import mujoco
import numpy as np
import pytest

from tests import cases
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import captions
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import demonstrations
from vlatrace_jax.envs.tabletop import expert
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.envs.tabletop import starts

ENGINES = ["mujoco", pytest.param("mjx", marks=pytest.mark.slow)]
TASKS = [
  it for suite in catalog.SUITES.values() for it in suite if not it.trained
]
SLOTS = 52  # One size, so that MJX compiles once.


def world_of(tasks, physics="mujoco", seed=0):
  world = envs.load("tabletop_goal").open([0], physics=physics, slots=SLOTS)
  rng = random.Random(seed)
  for slot, task in zip(range(SLOTS), itertools.cycle(tasks)):
    world.place(slot, starts.draw(task.layout, rng), task.brief)
  return world


def play(world, steps, change=lambda actions: actions, aim=None):
  """Returns the step of each slot's success, or 0, and all joint positions."""
  ended, path = np.zeros(SLOTS, int), [world.qpos]
  for step in range(1, steps + 1):
    state = jax.device_get(world.state)
    actions = change(
      expert.act(state.configuration, state.goal if aim is None else aim)
    )
    progress = world.step(actions[:, None], ended == 0)
    assert not progress.diverged.any()
    ended[progress.success] = step
    path.append(world.qpos)
  return ended, np.array(path)


def test_the_suites():
  for name in catalog.FINE_TUNING:
    tasks = envs.load(name).tasks
    assert len({task.instruction for task in tasks}) == len(tasks) >= 5
    subgoals = {len(task.subgoals) for task in tasks}
    assert subgoals == {2 if name == "tabletop_long" else 1}
  assert len({task.layout for task in catalog.SUITES["tabletop_goal"]}) == 1


def test_unseen_tasks_are_new_words_in_known_scenes():
  tuned = [t for name in catalog.FINE_TUNING for t in catalog.SUITES[name]]
  for task in catalog.SUITES["tabletop_unseen"]:
    assert task.instruction not in {it.instruction for it in tuned}
    same_scene = [it.subgoals for it in tuned if it.layout == task.layout]
    assert same_scene and task.subgoals not in same_scene


def test_a_start_depends_on_both_seeds_the_task_and_the_trial():
  def start(env_seed=7, seed=0, task=0, trial=0):
    suite = envs.load("tabletop_goal", env_seed).with_seed(seed)
    return scene.object_positions(suite.start(task, trial).qpos)[:, :2]

  np.testing.assert_array_equal(start(), start())
  for other in [{"env_seed": 8}, {"seed": 1}, {"task": 1}, {"trial": 10**9}]:
    assert (start(**other) != start()).all()
  spread = np.std([start(trial=trial) for trial in range(100)], axis=0)
  assert spread.min() > 0.05


def test_starts_stay_as_run_folders_have_stored_them():
  found = [envs.load(name).fingerprint(1, 3) for name in catalog.SUITES]
  assert found == [
    "1e077f765cf4",
    "2db57d8f67e6",
    "d12bf87d797e",
    "efbb4a17faae",
    "ce9c64d6a470",
    "0b3103d1ef55",
  ]


def test_every_instruction_picks_out_one_object():
  rng, names = random.Random(0), list(scene.COLORS)
  tasks = TASKS * 10 + [catalog.random_task(rng) for _ in range(1000)]
  for task in tasks:
    frame = starts.draw(task.layout, rng)
    (x, y), other, ball, capsule = scene.object_positions(frame.qpos)[:, :2]
    for said, shown in zip(task.layout.colors, frame.colors, strict=True):
      assert said in (None, names[shown])

    def nearer(point):
      return 1.5 * np.hypot(*(point - (x, y))) < np.hypot(*(point - other))  # noqa: B023

    assert {
      None: frame.colors[0] != frame.colors[1],
      "left": y < other[1] - 0.05,
      "right": y > other[1] + 0.05,
      "front": x > other[0] + 0.05,
      "back": x < other[0] - 0.05,
      "ball": nearer(ball),
      "capsule": nearer(capsule),
      "mat": np.allclose((x, y), frame.places[1]),
    }[task.layout.relation]
    assert not goals.survey(frame, task.goal).placed.any()


def test_kinematics_agree_with_mujoco():
  model = scene.model()
  data = mujoco.MjData(model)
  for wanted in np.random.RandomState(0).uniform(
    arm.LOWEST, arm.HIGHEST, (50, 4)
  ):
    data.qpos[:4] = arm.joints(wanted)
    mujoco.mj_kinematics(model, data)
    hand = data.body("hand")
    np.testing.assert_allclose(hand.xpos, wanted[:3], atol=1e-9)
    assert np.arctan2(hand.xmat[3], hand.xmat[0]) == pytest.approx(wanted[3])
    np.testing.assert_allclose(arm.pose(data.qpos), wanted, atol=1e-9)


@pytest.mark.parametrize("physics", ["mujoco", cases.lengthy("mjx")])
def test_the_expert_solves_every_task_without_teleporting(physics):
  ended, path = play(world_of(TASKS, physics), 55)
  assert ended.min() > 8
  moves = np.diff(scene.object_positions(path), axis=0)
  assert np.linalg.norm(moves, axis=-1).max() < 0.06
  assert scene.model().neq == 0


@pytest.mark.slow
def test_the_engines_agree_step_for_step():
  (ends, path), (mjx_ends, mjx_path) = (
    play(world_of(TASKS, physics), 55) for physics in ("mujoco", "mjx")
  )
  assert (ends == mjx_ends).mean() > 0.85
  apart = np.linalg.norm(
    scene.object_positions(path[-1]) - scene.object_positions(mjx_path[-1]),
    axis=-1,
  )
  assert np.median(apart.max(axis=1)) < 0.002


def test_nothing_is_lifted_without_friction():
  model = scene.model()
  model.geom_condim[:] = 1
  try:
    ended, _ = play(world_of(catalog.SUITES["tabletop_object"][:3]), 25)
  finally:
    model.geom_condim[:] = 3
  assert (ended > 0).mean() < 0.1


@pytest.mark.parametrize("physics", ENGINES)
def test_a_grasp_neither_chatters_nor_slips(physics):
  _, path = play(world_of(TASKS, physics), 55)
  hand, opening = arm.pose(path)[..., None, :3], arm.opening(path)
  nearest = np.linalg.norm(scene.object_positions(path) - hand, axis=-1).min(-1)
  carrying = (nearest < 0.03) & (opening < 0.05) & (hand[..., 0, 2] > 0.04)
  assert carrying.any(axis=0).all()
  assert opening[carrying].min() > 0.033
  assert nearest[carrying].max() < 0.01


def test_an_object_must_be_let_go():
  world, closed = world_of(TASKS[:10]), np.zeros(SLOTS, bool)

  def hold_on(actions):
    closed[actions[:, 6] > 0] = True
    actions[closed, 6] = 1
    return actions

  ended, _ = play(world, 35, hold_on)
  subgoals = goals.survey(world.state.configuration, world.state.goal)
  assert np.abs(subgoals.position - subgoals.destination).max() < 0.012
  assert not ended.any()


def test_doing_another_task_or_half_of_one_is_no_success():
  tasks = catalog.SUITES["tabletop_goal"]
  world = world_of(tasks)
  others = np.stack([tasks[(slot + 1) % 5].goal for slot in range(SLOTS)])
  assert not play(world, 35, aim=others)[0].any()
  assert goals.survey(world.state.configuration, others).placed.all()

  world = world_of(catalog.SUITES["tabletop_long"])
  first = world.state.goal[:, [0, 0]]
  assert not play(world, 35, aim=first)[0].any()
  assert goals.survey(world.state.configuration, first).placed.all()


@pytest.mark.parametrize("physics", ENGINES)
def test_each_value_of_an_action_does_what_it_says(physics):
  world = world_of(TASKS[:1], physics)
  before = world.observe(range(7), ()).state
  actions = np.zeros((SLOTS, 3, 7))
  actions[:7, 0] = 0.3 * np.eye(7)
  actions[6] = actions[6, 0]
  world.step(actions, np.full(SLOTS, 3))
  change = world.observe(range(7), ()).state - before
  expected = np.zeros((7, 8))
  expected[[0, 1, 2, 5], [0, 1, 2, 5]] = 0.3 * arm.STRIDE
  expected[6, 6:] = -scene.FINGER_TRAVEL, scene.FINGER_TRAVEL
  np.testing.assert_allclose(change, expected, rtol=0.25, atol=0.003)


@pytest.mark.parametrize("physics", ["mujoco", cases.lengthy("mjx")])
def test_wild_actions_break_nothing(physics):
  world, rng = world_of(TASKS, physics), np.random.RandomState(0)
  for _ in range(15):
    actions = rng.uniform(-3, 3, (SLOTS, 1, 7)) - np.eye(7)[2]
    progress = world.step(np.repeat(actions, 4, axis=1), np.full(SLOTS, 4))
    assert not progress.diverged.any()
  assert scene.object_positions(world.qpos)[..., 2].min() > 0.005


@pytest.mark.parametrize("physics", ENGINES)
def test_a_broken_slot_is_reported_and_spares_the_others(
  physics, tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)  # MuJoCo logs its warning to a file.
  sound, broken = world_of(TASKS, physics), world_of(TASKS, physics)
  start = envs.load("tabletop_goal").start(0, 0)
  bad = start._replace(qpos=np.where(np.arange(34) == 8, np.nan, start.qpos))
  broken.place(3, bad._replace(qpos=np.float32(bad.qpos)), TASKS[0].brief)
  actions, counts = np.ones((SLOTS, 2, 7)), np.full(SLOTS, 2)
  sound.step(actions, counts)
  progress = broken.step(actions, counts)
  assert np.flatnonzero(progress.diverged).tolist() == [3]
  assert not progress.success.any()
  np.testing.assert_array_equal(
    *(np.delete(w.qpos, 3, 0) for w in (sound, broken))
  )
  broken.reset(3, 0, 0)
  assert not broken.step(actions, counts).diverged.any()


def test_bad_requests():
  suite = envs.load("tabletop_goal")
  with pytest.raises(errors.UserError, match="trial=-1"):
    suite.start(0, -1)
  with pytest.raises(errors.UserError, match="camera 'side'"):
    world_of(TASKS).observe([0], ["side"])
  with pytest.raises(errors.UserError, match="Actions have shape"):
    world_of(TASKS).step(np.zeros((SLOTS, 1, 4)), np.ones(SLOTS))


def test_demonstrations_repeat_and_hold_the_experts_next_actions():
  task = catalog.SUITES["tabletop_long"][0]
  first, again, other = (
    demonstrations.record(lambda _: task, 20, 4, seed) for seed in "aab"
  )
  np.testing.assert_array_equal(first.actions, again.actions)
  assert not set(first.frames.places.flat) & set(other.frames.places.flat)
  goal = np.stack([task.goal] * len(first.texts))
  np.testing.assert_allclose(
    first.actions[:, 0], expert.act(first.frames, goal), atol=1e-3
  )


def test_captions_say_where_things_are():
  frame = envs.load("tabletop_goal").start(0, 0)
  frame.qpos[6:8], frame.places[1] = (-0.16, -0.22), (0.001, 0.101)
  said = captions.describe(jax.tree.map(lambda x: np.stack([x] * 9), frame), "")
  things = {thing for caption in said for thing in caption.split(" and ")}
  assert len(things) == 7
  assert {"red cube at 0 0", "mat at 10 21"} < things
