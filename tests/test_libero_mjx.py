"""LIBERO on MJX's JAX backend. One scene and one size, so it compiles once."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests import libero_files
from tests import test_libero
from vlatrace_jax import envs
from vlatrace_jax.envs.physics import mjx_engine

pytestmark = libero_files.needed

TASK, SLOTS = 5, 3  # A bowl that stands on a ramekin.
COOKIES = slice(23, 26)


def opened(physics="mjx"):
  return test_libero.opened(envs.load("libero_spatial"), [TASK], SLOTS, physics)


def lift_the_cookies(world, steps):
  """Starts with the box of cookies between the fingers."""
  start = envs.load("libero_spatial").start(TASK, 0)
  world.place(0, TASK, start)
  qpos = start.qpos.copy()
  qpos[COOKIES] = world.observe([0], ()).state[0, :3]
  qpos[7:9] = 0.031, -0.031
  closed = np.array([-1.0, 1.0])
  world.place(0, TASK, dataclasses.replace(start, qpos=qpos, gripper=closed))
  actions = np.tile([0.3, 0, 0.3, 0, 0, 0.1, 1], (SLOTS, steps, 1))
  assert not world.step(actions, np.array([steps, 0, 0])).diverged.any()
  return qpos


def test_only_mjx_is_labelled_approximate():
  suite = envs.load("libero_spatial")
  (caveat,) = suite.engine_caveats("mjx")
  assert re.search("approximate.* mm", caveat)
  assert suite.engine_caveats("mujoco") == suite.engine_caveats("auto") == []


@pytest.mark.slow
def test_a_grasp_goes_as_on_mujoco():
  with opened() as ours, opened("mujoco") as exact:
    before = lift_the_cookies(ours, 6)
    lift_the_cookies(exact, 6)
    assert exact.qpos[0, COOKIES][2] > before[COOKIES][2] + 0.005
    np.testing.assert_allclose(ours.qpos[0, :26], exact.qpos[0, :26], atol=2e-3)
    assert ours.verdict(0).touched == exact.verdict(0).touched != {}


@pytest.mark.slow
def test_a_slot_that_overflows_or_breaks_is_an_error_and_spares_the_others():
  start = envs.load("libero_spatial").start(TASK, 0)
  actions = np.random.RandomState(0).uniform(-1, 1, (SLOTS, 2, 7))
  heap = start.qpos.copy()
  for other in (16, 30):  # The second bowl and the ramekin.
    heap[other : other + 7] = heap[9:16] + np.eye(7)[2] * other / 3e4
  with opened() as world:
    world.place(0, TASK, start)
    world.step(actions, np.array([2, 0, 0]))
    alone = world.qpos[0].copy()
    np.testing.assert_allclose(alone[9:], start.qpos[9:], atol=1e-3)

    world.place(0, TASK, dataclasses.replace(start, qpos=heap))
    world.place(1, TASK, dataclasses.replace(start, qvel=start.qvel * np.nan))
    world.place(2, TASK, start)
    progress = world.step(actions[::-1], np.full(SLOTS, 2))
    assert progress.diverged.tolist() == [True, True, False]
    np.testing.assert_array_equal(world.qpos[2], alone)
    # Nothing but the buffers was wrong with the heap.
    assert np.abs(world._engine.state.qvel[0]).max() < 1e3

    world.place(1, TASK, start)
    world.step(actions[[1, 0, 2]], np.array([0, 2, 0]))
    np.testing.assert_array_equal(world.qpos[1], alone)


@pytest.mark.slow
def test_the_program_lowers_for_tpu_and_cuda():
  with opened() as world:
    engine = world._engine
  live, state = (
    np.ones(256, bool),
    jax.tree.map(lambda it: it[[0] * 256], engine.state),
  )
  config = engine.config._replace(together=True)
  act = jax.jit(
    lambda *arguments: mjx_engine.act(engine.scene, *arguments, config)
  )
  exported = jax.export.export(act, platforms=["tpu", "cuda"])(
    live, state, np.zeros((256, 7), np.float32)
  )
  text = exported.mlir_module()
  assert "stablehlo.while" in text
  assert not re.search(r"[<x]f64>|@\w*callback", text)
  assert "precision = [DEFAULT" not in text


@pytest.mark.slow
@pytest.mark.lengthy
def test_two_devices_that_each_take_their_slots_at_once_agree_with_mujoco():
  command = [sys.executable, "-m", __name__]
  subprocess.run(
    command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, check=True
  )


def _on_two_devices():
  actions = np.random.RandomState(0).uniform(-1, 1, (SLOTS, 3, 7))
  with opened() as ours, opened("mujoco") as exact:
    engine = ours._engine
    engine.config = engine.config._replace(together=True)
    assert (jax.local_device_count(), len(engine.state.qpos)) == (2, 4)
    for world in (ours, exact):
      for slot in range(SLOTS):
        world.reset(slot, TASK, slot)
      assert not world.step(actions, np.array([3, 1, 2])).diverged.any()
    np.testing.assert_allclose(ours.qpos, exact.qpos, atol=1e-3)


if __name__ == "__main__":
  _on_two_devices()
