"""Our LIBERO against the original's episodes. `-s` prints the deviations."""

import contextlib
import dataclasses

import mujoco
import numpy as np
import pytest
from scipy.spatial import transform

from tests import libero_files
from tests.parity import reference
from vlatrace_jax import envs
from vlatrace_jax.envs.libero import init_states
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.envs.physics import engine

pytestmark = libero_files.needed

WARM_UP = 10
CAMERAS = {"main": "agentview", "wrist": "wrist"}
_EPISODES = reference.cases("libero/*.npz")


class Recording:
  def __init__(self, file):
    self.name = file.stem
    self.stored = stored = dict(np.load(file, allow_pickle=False))
    self.suite = envs.load(str(stored["suite"]), int(stored["seed"]))
    self.task = int(stored["task_index"])
    row = WARM_UP - 1
    self.start = engine.Start(
      qpos=stored["qpos"][row],
      qvel=stored["qvel"][row].astype(float),
      seen_qpos=stored["qpos"][row],
      seen_fingers=stored["gripper_qpos"][row],
      fixture_pos=stored["fixture_pos"].reshape(-1, 3),
      fixture_quat=stored["fixture_quat_wxyz"].reshape(-1, 4),
      gripper=np.array([1.0, -1.0]),
      goal_rotation=stored["ctrl_initial_goal_ori"],
    )

  def open(self, physics="mujoco"):
    return contextlib.closing(
      self.suite.open([self.task], physics=physics, slots=1)
    )

  def replay(self, physics, steps=None):
    """Returns our state and success after each of the recorded actions."""
    states, successes = [], []
    played = slice(WARM_UP, steps and WARM_UP + steps)
    with self.open(physics) as world:
      world.place(0, self.task, self.start)
      for action in self.stored["actions"][played]:
        progress = world.step(action[None, None], np.ones(1, int))
        assert not progress.diverged[0]
        successes.append(progress.success[0])
        states.append(world.observe([0], ()).state[0])
    states = np.array(states)
    offsets = states[:, :3] - self.stored["eef_pos"][played]
    hand = np.linalg.norm(offsets, axis=1).max()
    ours, theirs = first(successes), first(self.stored["success"][played])
    print(
      f"\n{self.name} on {physics}: hand {1000 * hand:.2f} mm off; "
      f"first success {ours}, originally {theirs}"
    )
    return states, hand, ours, theirs


def first(successes):
  return int(np.argmax(successes)) if np.any(successes) else None


@pytest.fixture(scope="module", params=_EPISODES)
def recording(request):
  return Recording(request.param)


def test_the_task_and_its_joints(recording):
  stored = recording.stored
  task = recording.suite.tasks[recording.task]
  assert task.name == str(stored["bddl_name"]).removesuffix(".bddl")
  assert task.instruction == stored["language"]
  with recording.open() as world:
    joints = [world.model.joint(i).name for i in range(world.model.njnt)]
  assert joints == stored["joint_names"].tolist()


def test_replay_on_mujoco(recording):
  states, hand, ours, theirs = recording.replay("mujoco")
  assert hand < 0.005
  assert (ours is None) == (theirs is None)
  assert ours is None or abs(ours - theirs) <= 3
  # One step in, nothing has drifted, and a sensor a substep late would show.
  stored = {
    k: v[WARM_UP]
    for k, v in recording.stored.items()
    if k.startswith(("eef", "gripper_q"))
  }
  np.testing.assert_allclose(
    states[0, :3], stored["eef_pos"], rtol=0, atol=1e-6
  )
  np.testing.assert_allclose(
    states[0, 6:], stored["gripper_qpos"], rtol=0, atol=1e-6
  )
  # The sign of the axis-angle is robosuite's too, not only the rotation.
  quaternions = recording.stored["eef_quat_xyzw"][WARM_UP:]
  turned = transform.Rotation.from_rotvec(states[:, 3:6]).as_quat()
  assert (np.sum(turned * quaternions, axis=1) > 0.999).all()


@pytest.mark.parametrize("physics", [libero_files.WARP])
@pytest.mark.parametrize("file", _EPISODES[-1:])
def test_the_first_steps_on_warp_follow_the_original(file, physics):
  states, hand, _, _ = Recording(file).replay(physics, steps=10)
  assert hand < 0.001
  assert np.linalg.norm(states[-1, :3] - states[0, :3]) > 0.005


@pytest.mark.lengthy  # Warp takes minutes for an episode on a CPU.
@pytest.mark.parametrize("physics", [libero_files.WARP])
def test_replay_on_warp_has_the_same_outcome(recording, physics):
  _, _, ours, theirs = recording.replay(physics)
  assert (ours is None) == (theirs is None)


@pytest.mark.slow
@pytest.mark.lengthy
def test_five_in_six_replays_on_mjx_have_the_same_outcome():
  recordings = [Recording(*it.values) for it in _EPISODES if it.values[0]]
  if not recordings:
    pytest.skip("There are no recorded episodes.")
  replays = [recording.replay("mjx") for recording in recordings]
  same = sum((ours is None) == (theirs is None) for *_, ours, theirs in replays)
  assert 6 * same >= 5 * len(replays)


@pytest.mark.parametrize("renderer", [libero_files.WARP])
@pytest.mark.lengthy
def test_warps_pictures_and_masks(recording, renderer):
  stored, errors, agreements = recording.stored, [], []
  suite = recording.suite.with_renderer(renderer)
  world = suite.open([recording.task], physics="mujoco", slots=3)
  with contextlib.closing(world):
    for slot, qpos in enumerate(stored["image_qpos"][:3]):
      start = dataclasses.replace(recording.start, seen_qpos=qpos)
      world.place(slot, recording.task, start)
      seen = world.observe([slot], list(CAMERAS), masks=True)
      for row, camera in enumerate(CAMERAS.values()):
        their_rgb = stored[f"{camera}_rgb"][slot, ::-1, ::-1].astype(int)
        their_mask = stored[f"{camera}_seg"][slot, ::-1, ::-1]
        errors.append(np.abs(seen.images[0, row] - their_rgb).mean())
        agreements.append((seen.masks[0, row] == their_mask).mean())
  print(
    f"\n{recording.name} drawn by Warp: {np.mean(errors):.2f} grey levels off, "
    f"{max(errors):.2f} at worst; masks agree on {min(agreements):.2%}"
  )
  assert max(errors) <= 10
  assert min(agreements) >= 0.98


def test_pictures_and_masks(recording):
  stored, worst = recording.stored, np.array([0.0, 1.0, 1.0])
  with recording.open() as world:
    assert world.instances[1:-3] == tuple(stored["seg_names"][1:-3])
    for index, qpos in enumerate(stored["image_qpos"]):
      world.place(
        0, recording.task, dataclasses.replace(recording.start, seen_qpos=qpos)
      )
      seen = world.observe([0], list(CAMERAS), masks=True)
      for rgb, mask, camera in zip(
        seen.images[0], seen.masks[0], CAMERAS.values(), strict=True
      ):
        their_rgb = stored[f"{camera}_rgb"][index, ::-1, ::-1]
        their_mask = stored[f"{camera}_seg"][index, ::-1, ::-1]
        error = np.abs(rgb.astype(int) - their_rgb).mean()
        agreement = (mask == their_mask).mean()
        assert error <= 1
        assert agreement >= 0.99
        overlaps = [1.0]
        for value, pixels in enumerate(np.bincount(their_mask.ravel())):
          if pixels >= 100:
            ours, theirs = mask == value, their_mask == value
            overlaps.append((ours & theirs).sum() / (ours | theirs).sum())
        assert min(overlaps) >= 0.9
        # A lit burner is too small to move the mean.
        if (glowing := is_red(their_rgb)).sum() >= 20:
          assert is_red(rgb)[glowing].mean() > 0.8
        worst = np.array(
          [
            max(worst[0], error),
            *np.minimum(worst[1:], [agreement, min(overlaps)]),
          ]
        )
  print(
    f"\n{recording.name}: grey levels, mask agreement, IoU at worst: {worst}"
  )


def is_red(rgb):
  red, green, blue = rgb.astype(int).transpose(2, 0, 1)
  return red > np.maximum(green, blue) + 80


@pytest.mark.slow
@pytest.mark.lengthy
def test_settling_reaches_the_recorded_start(recording):
  suite, task, stored = recording.suite, recording.task, recording.stored
  rows = init_states.read(suite.init_file(task))[[stored["init_state_index"]]]
  np.testing.assert_array_equal(rows[0], stored["init_state"])
  settled = launcher.settle(launcher.find_python(None), suite, task, rows)
  for field, expected in vars(recording.start).items():
    if field != "seen_qpos":
      np.testing.assert_allclose(
        settled[field][0], expected, atol=1e-6, err_msg=field
      )
  for step, shown in zip(
    stored["image_steps"], stored["image_qpos"], strict=True
  ):
    if step == WARM_UP - 1:
      np.testing.assert_allclose(settled["seen_qpos"][0], shown, atol=1e-6)


def test_touch_in_the_stored_states(recording):
  stored, found = recording.stored, []
  with recording.open() as world:
    things = list(world.instances[1:-3])
    editor, start = world.editor, recording.start
    for qpos, qvel in zip(stored["qpos"], stored["qvel"], strict=True):
      editor.load(qpos, start.fixture_pos, start.fixture_quat)
      # A step's contacts are those from before its last substep.
      back = -editor.model.opt.timestep
      mujoco.mj_integratePos(
        editor.model, editor.data.qpos, np.float64(qvel), back
      )
      mujoco.mj_forward(editor.model, editor.data)
      found.append(editor.data.sensordata[: len(things)] > 0)
    world.place(0, recording.task, start)
    for action in stored["actions"][WARM_UP:]:
      world.step(action[None, None], np.ones(1, int))
    replayed = world.verdict(0).touched
  names, theirs = stored["object_names"].tolist(), stored["gripper_touch"]
  ours = np.array(found)[:, [things.index(name) for name in names]]
  agreement = (ours == theirs).all(axis=1).mean()
  print(f"\n{recording.name}: touch agrees on {agreement:.1%} of steps")
  assert agreement >= 0.98
  firsts = {name: first(it) for name, it in zip(names, theirs.T, strict=True)}
  assert replayed.keys() & names == {
    k for k, v in firsts.items() if v is not None
  }
