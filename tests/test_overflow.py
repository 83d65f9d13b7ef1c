"""A full contact buffer is an error.

LIBERO's tests do the same for `warp` and `mjx`.
"""

import dataclasses

import jax
import mujoco
from mujoco import mjx
import numpy as np
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.tabletop import scene


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file.


def with_memory(model, size):
  """Returns a model with another arena, which only its saved form can set."""
  saved = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
  mujoco.mj_saveModel(model, None, saved)
  # It is stored just before the buffer's size.
  old, new = (
    np.array([it, model.nbuffer], np.int64).tobytes()
    for it in (model.narena, size)
  )
  saved = saved.tobytes().replace(old, new, 1)
  small = mujoco.MjModel.from_binary_path("small.mjb", {"small.mjb": saved})
  assert small.narena == size
  return small


def check_every_size(model, play):
  """With any amount of memory, a step is either right or an error."""
  expected, diverged = play(model)
  assert not diverged
  failed = []
  for size in np.geomspace(2**19, 2**13, 25).astype(int):
    qpos, diverged = play(with_memory(model, size // 64 * 64))
    assert diverged or np.array_equal(qpos, expected)
    failed.append(diverged)
  assert (failed[0], failed[-1]) == (False, True)


def test_the_tabletop_on_mujoco(monkeypatch):
  def play(model):
    monkeypatch.setattr(scene, "model", lambda: model)
    world = envs.load("tabletop_goal").open([0], physics="mujoco", slots=1)
    world.reset(0, 0, 0)
    progress = world.step(np.ones((1, 2, 7)), np.array([2]))
    return world.qpos, progress.diverged[0]

  check_every_size(scene.model(), play)


@libero_files.needed
def test_libero_on_mujoco(monkeypatch):
  suite, rigs, build = envs.load("libero_10"), [], engines.build
  monkeypatch.setattr(engines, "build", lambda _, rig, slots: rigs.append(rig))
  suite.open([2], physics="mujoco", slots=1)

  def play(model):
    simulator = build("mujoco", dataclasses.replace(rigs[0], model=model), 1)
    simulator.reset(0, suite.start(2, 0))
    reading = simulator.step(np.zeros(1, int), np.ones((1, 7)))
    return reading.qpos, reading.diverged[0]

  check_every_size(rigs[0].model, play)


def test_the_tabletop_sets_none_of_mjxs_caps():
  # Without `max_geom_pairs` and `max_contact_points`, MJX drops no contact.
  assert scene.model().nnumeric == 0


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_tabletop_on_mjx_has_room_for_every_pair_at_once():
  model = scene.model()
  data = mujoco.MjData(model)
  # All objects in the table and between the fingers, which no episode reaches.
  mujoco.mj_kinematics(model, data)
  heap = data.body("hand").xpos + np.random.RandomState(0).rand(4, 3) / 100
  scene.object_positions(data.qpos)[:] = heap
  mujoco.mj_forward(model, data)
  on_device = mjx.put_model(model, impl="jax")
  posed = mjx.make_data(model, impl="jax").replace(
    geom_xpos=np.float32(data.geom_xpos),
    geom_xmat=np.float32(data.geom_xmat).reshape(-1, 3, 3),
  )
  ours = jax.device_get(jax.jit(mjx.collision)(on_device, posed)._impl.contact)
  touching = set(map(frozenset, data.contact.geom.tolist()))
  assert len(touching) >= 18
  assert touching == set(map(frozenset, ours.geom[ours.dist < 0].tolist()))
