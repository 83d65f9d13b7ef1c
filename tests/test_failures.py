"""Scripted episodes that fail in known ways get the right kind."""

import contextlib

import numpy as np
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import failures
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.tabletop import expert
from vlatrace_jax.envs.tabletop import goals

OPEN, CLOSE = -1, 1


def kind_of(suite, task, world, slot=0):
  verdict = world.verdict(slot)
  assert not verdict.success
  spec, objects = suite.brief(task), suite.scenery(task)
  return failures.kind(spec, objects, verdict, world.path(slot))


def tabletop_action(world, pursued, script, memory):
  """The expert's action, until the script takes over."""
  action = expert.act(world.state.configuration, goals.encode(pursued)[None])[0]
  seen = world.inspect(0)
  memory["held"] = memory.get("held") or seen.holding
  is_high = seen.positions[pursued[0][1]][2] > 0.06
  memory["high"] = memory.get("high") or is_high
  if script == "wait":
    return [0, 0, 1, 0, 0, 0, OPEN]
  if script == "grip" and memory["held"]:
    return [0, 0, 0, 0, 0, 0, CLOSE]
  if script in ("open", "keep") and memory["high"]:
    return [0, 0, 0, 0, 0, 0, OPEN if script == "open" else CLOSE]
  return action


@pytest.mark.parametrize(
  "name, pursued, script, expected",
  [
    ("tabletop_goal", ("cube_1", "plate"), "wait", "touched_nothing"),
    ("tabletop_goal", ("capsule", "plate"), "", "wrong_object"),
    ("tabletop_goal", ("cube_1", "plate"), "grip", "never_lifted"),
    ("tabletop_goal", ("cube_1", "mat"), "open", "dropped"),
    ("tabletop_goal", ("cube_1", "plate"), "keep", "never_released"),
    ("tabletop_goal", ("cube_1", "mat"), "", "wrong_place"),
    ("tabletop_long", ("cube_1", "plate"), "", "finished_part"),
    ("tabletop_cf", ("cube_1", "plate"), "", "wrong_object"),
  ],
)
def test_scripted_failures_on_the_tabletop(name, pursued, script, expected):
  suite = envs.load(name)
  world = suite.open([0], physics="mujoco", slots=1)
  for trial in range(3):
    world.reset(0, 0, trial)
    memory = {}
    for _ in range(40):
      action = tabletop_action(world, [("on", *pursued)], script, memory)
      if world.step(np.array([[action]]), np.array([1])).success[0]:
        break
    assert kind_of(suite, 0, world) == expected


def follow(world, legs):
  for point, grip, steps in legs:
    for _ in range(steps):
      hand = world.observe([0], ()).state[0, :3]
      move = np.clip((np.array(point) - hand) / 0.06, -0.8, 0.8)
      world.step(np.array([[[*move, 0, 0, 0, grip]]]), np.array([1]))


def grasp(world, thing, above):
  x, y, z = world.inspect(0).positions[thing]
  return [
    ((x, y, z + 0.22), OPEN, 35),
    ((x, y, z + above), OPEN, 35),
    ((x, y, z + above), CLOSE, 12),
  ]


@libero_files.needed
def test_scripted_failures_in_libero():
  suite = envs.load("libero_object")
  with contextlib.closing(suite.open([0], physics="mujoco", slots=1)) as world:
    world.reset(0, 0, 0)
    soup = grasp(world, "alphabet_soup_1", above=0.015)
    x, y, z = soup[-1][0]
    lifted = [*soup, ((x, y, z + 0.15), CLOSE, 25)]
    lowered = [*lifted, ((x - 0.04, y, z), CLOSE, 35)]
    scripts = {
      "touched_nothing": soup[:1],
      "wrong_object": grasp(world, "tomato_sauce_1", above=0.015),
      "never_lifted": soup,
      "never_released": lifted,
      "dropped": [*lifted, ((x, y, z + 0.15), OPEN, 20)],
      "wrong_place": [*lowered, ((x - 0.04, y, z), OPEN, 20)],
    }
    found = {}
    for name, legs in scripts.items():
      world.reset(0, 0, 0)
      follow(world, legs)
      found[name] = kind_of(suite, 0, world)
    assert found == {name: name for name in scripts}


@libero_files.needed
def test_half_of_a_long_task_and_a_knob_that_is_only_touched():
  suite = envs.load("libero_10")
  assert "alphabet soup and the tomato sauce" in suite.tasks[0].instruction
  with contextlib.closing(suite.open([0], physics="mujoco", slots=1)) as world:
    world.reset(0, 0, 0)
    legs = grasp(world, "tomato_sauce_1", above=0.015)
    x, y, z = legs[-1][0]
    basket = world.inspect(0).positions["basket_1"][:2]
    legs += [
      ((x, y, z + 0.25), CLOSE, 30),
      ((*basket, z + 0.25), CLOSE, 50),
      ((*basket, z + 0.12), CLOSE, 25),
      ((*basket, z + 0.12), OPEN, 25),
    ]
    follow(world, legs)
    assert kind_of(suite, 0, world) == "finished_part"

  suite = envs.load("libero_goal")
  assert suite.tasks[7].instruction == "turn on the stove"
  with contextlib.closing(suite.open([7], physics="mujoco", slots=1)) as world:
    world.reset(0, 7, 0)
    follow(world, grasp(world, "flat_stove_1", above=0.02))
    assert kind_of(suite, 7, world) == "never_operated"


def test_without_a_path_only_touches_decide():
  spec = task_lib.TaskSpec(
    "", (task_lib.Goal("goal", (("on", "cup", "tray"),)),), ("cup",)
  )
  objects = task_lib.SceneObjects({"cup": "", "tray": "", "pen": ""})
  kinds = [
    failures.kind(spec, objects, task_lib.Verdict(False, [], touched), None)
    for touched in ({}, {"pen": 3}, {"pen": 3, "cup": 9})
  ]
  assert kinds == ["touched_nothing", "wrong_object", "unknown"]


def test_a_flickering_contact_is_one_lift():
  heights = np.array([0, 0, 0.01, 0.05, 0.1, 0.1, 0.05, 0, 0, 0])
  touching = np.array([0, 1, 1, 1, 1, 0, 0, 1, 0, 0], bool)
  path = failures.Path(
    things=("cup",),
    hand=np.zeros((10, 3)),
    positions=heights[:, None, None] * [0, 0, 1],
    touching=touching[:, None],
    subgoals=np.zeros((10, 1), bool),
  )
  assert failures.lifts(path) == [
    failures.Lift("cup", step=4, release_step=9, fell=False)
  ]
