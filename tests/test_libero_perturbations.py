"""Perturbations of LIBERO's scenes, and of what its renderer draws."""

import contextlib
import dataclasses

import numpy as np
import pytest

from tests import libero_files
from tests import test_rendering
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import perturbing
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import pool

PUSH_THE_PLATE = 5  # Its goal is a region of the table.


def perturbed(spec, kind, severity=1.0, trial=0):
  added = task_lib.Perturbation(kind, severity, (0, 1, 2, trial))
  return dataclasses.replace(spec, perturbations=(added,))


def test_the_renderers_shortcuts_stay_exact_as_the_look_changes():
  room = test_rendering.playroom()
  extra = '<body name="extra"><geom size=".1" rgba="1 0 0 1"/></body>'
  room = dataclasses.replace(
    room,
    xml=room.xml.replace("</worldbody>", f"{extra}</worldbody>"),
    optional_bodies=("extra",),
    surfaces={"floor": ("even",)},
  )
  turn = perturbing.rotation(np.array([1, 0, 0]), 0.4)
  looks = [
    messages.Look(
      camera_poses={"fixed": ([0.3, -1, 1], np.array([4, 2, 0, 1]))}
    ),
    messages.Look(light_gain=np.array([0.5, 0.7, 0.3])),
    messages.Look(light_turn=turn),
    messages.Look(tints={"floor": np.array([1, 0.2, 0.2])}),
    messages.Look(shown_bodies={"extra": ([0, -0.3, 0.5], [1, 0, 0, 0])}),
  ]
  usual = next(test_rendering.playroom_shots(1))
  # One series, so each image is made from the one before.
  requests = [usual]
  for look in looks:
    requests += [dataclasses.replace(usual, look=look), usual]

  def draw(*, cull):
    renderer = pool.Pool(room, most_workers=1, cull=cull)
    with contextlib.closing(renderer):
      return renderer.draw(requests)

  quick, plain = draw(cull=True), draw(cull=False)
  for number, (ours, mujocos) in enumerate(zip(quick, plain, strict=True)):
    assert (ours.rgb == mujocos.rgb).all()
    assert (ours.mask == mujocos.mask).all()
    assert (ours.rgb == quick[0].rgb).all() == (number % 2 == 0)
  assert (quick[1].mask != quick[0].mask).any()


@pytest.fixture(scope="module")
def suite():
  return envs.load("libero_goal")


@libero_files.needed
def test_the_hand_moves_by_the_stated_distance_and_stays_there(suite):
  environment = suite.open([0], physics="mujoco", slots=2)
  for trial in range(3):
    environment.reset(0, 0, trial)
    environment.reset(
      1, 0, trial, perturbed(suite.brief(0), "start_pose", 1, trial)
    )
    usual, moved = environment.observe([0, 1], []).state
    x, y, z = (moved - usual)[:3]
    assert (np.hypot(x, y), z) == pytest.approx((0.12, 0), abs=1e-3)
    assert np.abs(moved - usual)[3:6].max() > 0.5
    idle = np.tile([0.0] * 6 + [-1.0], (2, 5, 1))
    environment.step(idle, np.array([5, 5]))
    later = environment.observe([1], []).state[0]
    np.testing.assert_allclose(later, moved, atol=0.01)


@libero_files.needed
def test_the_layout_shifts_as_one_with_the_goals_region(suite):
  task = PUSH_THE_PLATE
  environment = suite.open([task], physics="mujoco", slots=2)
  problem, start = suite.problem(task), suite.start(task, 0)
  ((_, plate, region),) = problem.goal
  corners = np.reshape(problem.regions[region].rectangles[0], (2, 2))
  x = environment.model.joint(f"{plate}_joint0").qposadr[0]
  solved = start.qpos.copy()
  solved[x : x + 2] = corners[1] - 0.01  # Clear of the cream cheese.
  spec = perturbed(suite.brief(task), "objects")
  environment.reset(0, task, 0)
  environment.place(1, task, dataclasses.replace(start, qpos=solved), spec)
  usual, moved = (environment.inspect(slot).positions for slot in (0, 1))
  shift, *others = (
    moved[name] - usual[name] for name in usual if name != plate
  )
  np.testing.assert_allclose(others, [shift] * len(others), atol=1e-9)
  assert np.linalg.norm(shift) == pytest.approx(0.1)
  is_in_old_region = (corners[0] < moved[plate][:2]) & (
    moved[plate][:2] < corners[1]
  )
  assert not is_in_old_region.all()
  progress = environment.step(np.zeros((2, 1, 7)), np.array([1, 1]))
  assert progress.success.tolist() == [False, True]


@libero_files.needed
@pytest.mark.slow
def test_each_look_changes_its_own_slots_images_alone(suite):
  usual = suite.brief(0)
  specs = {kind: perturbed(usual, kind) for kind in task_lib.OF_THE_LOOK}

  def observe(specs):
    edited = [(0, spec) for spec in specs]
    environment = suite.open([0], physics="mujoco", slots=1, edited=edited)
    with contextlib.closing(environment):
      for spec in specs:
        environment.reset(0, 0, 0, spec)
        yield environment.observe([0], ["main"], masks=True)

  (alone,) = observe([usual])
  *changed, after = observe([*specs.values(), usual])
  assert (after.images == alone.images).all()  # With the distractors hidden.
  for kind, seen in zip(specs, changed, strict=True):
    assert (seen.images != alone.images).any(axis=-1).mean() > 0.01
    if kind != "distractors":
      assert (seen.masks == alone.masks).all() == (kind != "camera")
    if kind == "colour":  # Only the table and the floor, but for edges.
      on_things = (seen.images != alone.images).any(axis=-1)[seen.masks > 0]
      assert on_things.mean() < 0.1


@libero_files.needed
def test_warps_renderer_refuses_another_look(suite):
  pytest.importorskip("warp")
  with pytest.raises(errors.UserError, match="renderer=gl"):
    suite.with_renderer("warp").check(0, perturbed(suite.brief(0), "camera"))
