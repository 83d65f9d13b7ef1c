"""LIBERO's tasks, starts and worlds. Parity is in `parity/test_libero.py`."""

import contextlib
import dataclasses
import os
import pickle
import shutil
import zipfile

import numpy as np
import psutil
import pytest

from tests import cases
from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import environment as environment_lib
from vlatrace_jax.envs.libero import init_states
from vlatrace_jax.envs.libero import starts
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.experiments import cli

SHIPPED = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
IDLE = np.array([0.0] * 6 + [-1.0])


def opened(suite, tasks, slots=1, physics="mujoco"):
  return contextlib.closing(suite.open(tasks, physics=physics, slots=slots))


def hold(world, action, steps):
  actions = np.tile(action, (world.slots, steps, 1))
  return world.step(actions, np.full(world.slots, steps))


def test_prompts_come_from_file_names_in_the_benchmarks_order():
  assert len(catalog.all_instructions()) == 130
  assert envs.load("libero_goal").tasks[7].instruction == "turn on the stove"
  assert (
    envs.load("libero_10").tasks[2].instruction
    == "turn on the stove and put the moka pot on it"
  )


@pytest.mark.parametrize("env_seed", [0, 7])
@pytest.mark.parametrize("name", SHIPPED)
def test_fifty_distinct_starts_are_shipped_for_every_task(name, env_seed):
  suite = envs.load(name, env_seed)
  for task in range(10):
    assert starts.path(starts.SHIPPED, name, env_seed, task).exists()
    assert suite.trials(task) == 50
    every = [suite.start(task, trial) for trial in range(50)]
    assert len({start.qpos.tobytes() for start in every}) == 50
    assert all(
      np.isfinite(s.qvel).all() and (s.gripper == [1, -1]).all() for s in every
    )
  with pytest.raises(errors.UserError, match="trial=50"):
    suite.start(0, 50)


def test_fixtures_stand_where_the_original_put_them():
  suite = envs.load("libero_goal")
  cabinets = [suite.start(7, trial).fixture_pos[0, :2] for trial in (0, 1)]
  np.testing.assert_allclose(
    cabinets, [(0.0246, -0.2390), (0.0348, -0.2416)], atol=6e-5
  )


def test_starts_of_another_task_or_cut_short_are_refused(tmp_path):
  shipped = starts.path(starts.SHIPPED, "libero_goal", 7, 0).read_bytes()
  for task, content in enumerate([shipped[:999], shipped]):
    file = starts.path(tmp_path, "libero_goal", 7, task)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
  for task in range(3):
    with pytest.raises(errors.UserError, match="vlatrace settle"):
      envs.load("libero_goal", starts_dir=tmp_path).start(task, 0)


def test_an_init_file_cannot_run_code(tmp_path):
  class Trap:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "ran"),)

  with zipfile.ZipFile(tmp_path / "init", "w") as archive:
    archive.writestr("archive/data.pkl", pickle.dumps(Trap(), 2))
  with pytest.raises(errors.UserError, match="mkdir"):
    init_states.read(tmp_path / "init")
  assert not (tmp_path / "ran").exists()


def test_an_angle_past_pi_keeps_its_axis():
  quaternion = np.array([np.cos(1.6), np.sin(1.6), 0, 0])
  np.testing.assert_allclose(
    environment_lib.axis_angle(quaternion), [3.2, 0, 0]
  )


@libero_files.needed
@pytest.mark.parametrize("name", [*SHIPPED, cases.lengthy("libero_90")])
def test_every_task_builds_and_steps(name):
  suite = envs.load(name)
  for tasks in suite.group_by_scene(range(len(suite.tasks))):
    with opened(suite, tasks, len(tasks)) as world:
      for slot, task in enumerate(tasks):
        world.reset(slot, task, 0)
        np.testing.assert_array_equal(
          world.qpos[slot], suite.start(task, 0).qpos
        )
        assert bool(suite.caveats(task)) == (name == "libero_90")
      before = world.observe(range(len(tasks)), ()).state
      progress = hold(world, IDLE + np.eye(7)[2], 3)
      after = world.observe(range(len(tasks)), ()).state
    assert (progress.steps == 3).all()
    assert not (progress.success | progress.diverged).any()
    assert (after[:, 2] - before[:, 2] > 0.01).all()


@libero_files.needed
@pytest.mark.parametrize("physics", libero_files.ENGINES_BUT_LENGTHY_WARP)
def test_the_bowl_stays_on_the_ramekin_and_the_gripper_closes(physics):
  suite = envs.load("libero_spatial")
  with opened(suite, [5], physics=physics) as world:
    world.reset(0, 5, 0)
    hold(world, -IDLE, 10)
    bowl = slice(9, 12)
    np.testing.assert_allclose(
      world.qpos[0, bowl], suite.start(5, 0).qpos[bowl], atol=1e-3
    )
    assert np.abs(world.observe([0], ()).state[0, 6:]).max() < 0.015


@libero_files.needed
@pytest.mark.parametrize("physics", libero_files.ENGINES_BUT_LENGTHY_WARP)
def test_a_slot_depends_on_no_neighbour_and_no_earlier_episode(physics):
  suite = envs.load("libero_10")
  actions = np.random.RandomState(0).uniform(-1, 1, (3, 4, 7))
  with opened(suite, [2], 3, physics) as world:
    world.reset(0, 2, 4)
    world.step(actions, np.array([4, 0, 0]))
    alone = world.qpos[0].copy()

    start = suite.start(2, 1)
    world.reset(0, 2, 0)
    world.place(1, 2, dataclasses.replace(start, qvel=start.qvel * np.nan))
    world.reset(2, 2, 4)
    progress = world.step(actions[::-1], np.array([2, 4, 4]))
    assert progress.diverged.tolist() == [False, True, False]
    assert progress.steps.tolist() == [2, 1, 4]
    np.testing.assert_array_equal(world.qpos[2], alone)

    world.reset(1, 2, 4)
    progress = world.step(actions[[1, 0, 2]], np.array([0, 4, 0]))
    assert not progress.diverged.any()
    np.testing.assert_array_equal(world.qpos[1], alone)


@libero_files.needed
@pytest.mark.parametrize("physics", libero_files.ENGINES_BUT_LENGTHY_WARP)
def test_goals_see_each_slots_own_fixtures(physics):
  suite = envs.load("libero_10")
  with opened(suite, [2], 3, physics) as world:
    pot = world.model.joint("moka_pot_1_joint0").qposadr[0]
    knob = world.model.joint("flat_stove_1_button").qposadr[0]
    start = suite.start(2, 0)
    aside = np.array([0, 0.2, 0])
    for slot, (stove_moved, pot_moved) in enumerate([(0, 0), (1, 0), (1, 1)]):
      qpos = start.qpos.copy()
      qpos[knob] = 1.0
      qpos[pot : pot + 3] = (
        start.fixture_pos[0] + [0.15, 0, 0.095] + pot_moved * aside
      )
      stove = start.fixture_pos + stove_moved * aside
      world.place(
        slot, 2, dataclasses.replace(start, qpos=qpos, fixture_pos=stove)
      )
    assert hold(world, IDLE, 4).success.tolist() == [True, False, True]


@libero_files.needed
@pytest.mark.parametrize("physics", [libero_files.WARP])
@pytest.mark.parametrize(
  "buffer", ["_CONTACTS_PER_SLOT", cases.lengthy("_CONSTRAINTS_PER_SLOT")]
)
def test_a_full_buffer_is_an_error(monkeypatch, physics, buffer):
  monkeypatch.setattr(f"vlatrace_jax.envs.physics.warp_engine.{buffer}", 16)
  with opened(envs.load("libero_10"), [2], physics=physics) as world:
    world.reset(0, 2, 0)
    assert hold(world, IDLE, 1).diverged.tolist() == [True]


@libero_files.needed
def test_the_burner_lights_a_step_late_and_is_in_no_mask():
  suite = envs.load("libero_goal")
  with opened(suite, [0]) as world:
    start = suite.start(0, 0)
    qpos = start.qpos.copy()
    knob = world.model.joint("flat_stove_1_button")
    qpos[knob.qposadr] = 0.49
    qvel = start.qvel.copy()
    qvel[knob.dofadr] = 2
    world.place(0, 0, dataclasses.replace(start, qpos=qpos, qvel=qvel))
    hold(world, IDLE, 1)
    assert world.qpos[0, knob.qposadr] > 0.5
    dark = world.observe([0], ["main"], masks=True)
    hold(world, IDLE, 1)
    lit = world.observe([0], ["main"], masks=True)
    stove = lit.masks == world.instances.index("flat_stove_1")

  def red(seen):
    return (
      seen.images[..., 0].astype(int) > seen.images[..., 1] + 80.0
    ) & stove

  assert red(dark).sum() == 0
  assert red(lit).sum() > 50


@libero_files.needed
def test_a_dead_renderer_is_an_error_and_closing_leaves_no_process():
  before = set(psutil.Process().children())
  with opened(envs.load("libero_10"), [2]) as world:
    world.reset(0, 2, 0)
    world.observe([0], ["main"])
    for child in set(psutil.Process().children()) - before:
      child.kill()
    with pytest.raises(errors.UserError, match="renderer stopped"):
      world.observe([0], ["main"])
  assert set(psutil.Process().children()) <= before


@libero_files.needed
def test_an_edited_checkout_is_not_comparable(tmp_path):
  suite = envs.load("libero_goal")
  folder = suite.sources.libero.folder
  (tmp_path / "assets").symlink_to(folder / "assets")
  shutil.copytree(folder / "bddl_files", tmp_path / "bddl_files")
  edited = envs.load("libero_goal", libero_root=tmp_path)
  with edited.task_file(3).open("a") as file:
    file.write("\n")
  assert edited.caveats(0) == []
  assert "differs from the released file" in edited.caveats(3)[0]
  assert edited.fingerprint(0, 0) == suite.fingerprint(0, 0)
  assert edited.fingerprint(3, 0) != suite.fingerprint(3, 0)


@libero_files.needed
@pytest.mark.slow
@pytest.mark.lengthy
def test_settle_reproduces_the_shipped_starts(tmp_path):
  line = "settle --suite=libero_10 --tasks=2 --trials=3"
  assert cli.main([*line.split(), f"--output_dir={tmp_path}"]) == 0
  recorded = envs.load("libero_10", starts_dir=tmp_path)
  assert (recorded.trials(2), recorded.caveats(2)) == (3, [])
  for field in dataclasses.fields(engine.Start):
    np.testing.assert_allclose(
      getattr(recorded.start(2, 2), field.name),
      getattr(envs.load("libero_10").start(2, 2), field.name),
      atol=1e-9,
    )


@libero_files.needed
def test_a_slot_is_drawn_as_it_is_while_another_steps():
  with opened(envs.load("libero_goal"), [0], slots=2) as world:
    for slot in range(2):
      world.reset(slot, 0, slot)
    waiting = world.observe_later([0], ["wrist"])
    world.step(np.ones((2, 3, 7)), np.array([0, 3]))
    early, both = waiting(), world.observe([0, 1], ["wrist"])
  np.testing.assert_array_equal(early.images[0], both.images[0])
  np.testing.assert_array_equal(early.state[0], both.state[0])
  assert early.images.shape[1] == 1 and (both.images[0] != both.images[1]).any()
