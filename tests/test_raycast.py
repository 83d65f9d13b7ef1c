"""The ray caster against MuJoCo's own renderer and rays."""

import contextlib
import random

import jax
import mujoco
import numpy as np
import pytest

from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.envs.rendering import raycast
from vlatrace_jax.envs.tabletop import cameras
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import demonstrations
from vlatrace_jax.envs.tabletop import scene

draw = jax.jit(jax.vmap(lambda frame: cameras.draw(frame, scene.CAMERAS)))


@pytest.fixture(scope="module")
def frames():
  """Moments of episodes; in half, the objects and the hand are also turned."""
  recorded = demonstrations.record(catalog.random_task, 30, 1, "rays").frames
  rows = random.Random(0).sample(range(len(recorded.qpos)), 60)
  chosen = jax.tree.map(lambda leaf: leaf[rows], recorded)
  rng = np.random.RandomState(0)
  for first in range(scene.ROBOT_JOINTS + 3, scene.model().nq, 7):
    turns = rng.normal(size=(30, 4))
    chosen.qpos[:30, first : first + 4] = turns / np.linalg.norm(
      turns, axis=1, keepdims=True
    )
  chosen.qpos[:30, 3] += rng.uniform(-1, 1, 30)
  return chosen


@pytest.mark.lengthy
def test_masks_agree_with_mujocos_renderer(frames):
  try:
    pool.find_backend(pool.requested_backend())
  except errors.UserError as error:
    pytest.skip(f"No OpenGL to compare with: {error}")
  # The pool draws group 1, and places bodies that are fixed.
  xml = scene.XML.replace(' mocap="true"', "")
  xml = xml.replace('<geom contype="0"', '<geom group="1" contype="0"')
  bodies = dict.fromkeys(["base", "upper_arm", "forearm", "quill"], "arm")
  bodies |= dict.fromkeys(["hand", "left_finger", "right_finger"], "gripper")
  bodies |= {name: name for name in scene.ITEMS}
  values = {body: scene.INSTANCES.index(it) for body, it in bodies.items()}
  stage = messages.VisualScene(
    xml, cameras.IMAGE_SIZE, scene.PLACES, (), values
  )
  shots = [
    messages.Request(
      *(camera, qpos, np.pad(places, [(0, 0), (0, 1)])),
      *(np.eye(4)[[0, 0]], np.zeros(0, bool), True),
    )
    for qpos, places in zip(frames.qpos, frames.places, strict=True)
    for camera in scene.CAMERAS
  ]
  with contextlib.closing(pool.Pool(stage, most_workers=1)) as painters:
    theirs = np.array([it.mask[::-1] for it in painters.draw(shots)])
  theirs = theirs.reshape(-1, 2, *theirs.shape[1:])
  ours = np.asarray(draw(frames)[1])
  for index, camera in enumerate(scene.CAMERAS):
    a, b = ours[:, index], theirs[:, index]
    overlaps = {
      name: ((a == value) & (b == value)).sum() / either
      for value, name in enumerate(scene.INSTANCES)
      if (either := ((a == value) | (b == value)).sum())
    }
    print(camera, f"{(a == b).mean():.5f}", overlaps)
    assert (a == b).mean() >= 0.98
    assert overlaps.keys() >= {"gripper", *scene.ITEMS}
    assert min(overlaps.values()) >= 0.8


@pytest.mark.parametrize("seed", range(3))
def test_any_primitives_from_anywhere_agree_with_mujocos_rays(seed):
  rng, size = np.random.RandomState(seed), 40
  spec = mujoco.MjSpec()
  for kind in ["SPHERE", "CAPSULE", "CYLINDER", "BOX"] * 3:
    spec.worldbody.add_geom(
      type=getattr(mujoco.mjtGeom, f"mjGEOM_{kind}"),
      size=rng.uniform(0.04, 0.15, 3),
      pos=rng.uniform(-0.4, 0.4, 3),
      quat=rng.normal(size=4),
    )
  model = spec.compile()
  data = mujoco.MjData(model)
  mujoco.mj_kinematics(model, data)
  geoms = raycast.Geoms(
    *(model.geom_type, model.geom_size, data.geom_xpos),
    *(data.geom_xmat.reshape(-1, 3, 3), np.ones((model.ngeom, 3))),
  )
  eye, light = np.array([0.1, 0, 1.0]), np.array([0.0, 0.6, -0.8])
  camera = raycast.Camera(eye, np.eye(3), np.float32(60))
  picture, seen = jax.jit(lambda: raycast.render(geoms, camera, light, size))()

  hit, normal = np.zeros(1, np.int32), np.zeros(3)
  expected, lit = np.zeros((2, size, size))
  offsets = ((np.arange(size) + 0.5) / size * 2 - 1) * np.tan(np.pi / 6)
  for row, column in np.ndindex(size, size):
    ray = np.array([offsets[column], -offsets[row], -1])
    mujoco.mj_ray(model, data, eye, ray, None, 1, -1, hit, normal)
    expected[row, column], lit[row, column] = hit[0], max(0, -normal @ light)
  assert len(np.unique(expected)) > 6
  assert (seen == expected).mean() > 0.998
  solid = (seen == expected) & (expected >= 0)
  shades = 255 * (0.45 + 0.55 * lit[solid])
  assert np.quantile(np.abs(picture[..., 0][solid] - shades), 0.995) < 2


def test_pictures_have_each_objects_colour_where_its_mask_is(frames):
  pictures, masks = jax.device_get(draw(frames))
  palette = np.array(list(scene.COLORS.values()))
  for index, name in enumerate(scene.OBJECTS):
    where = masks == scene.INSTANCES.index(name)
    shown = pictures[where] / pictures[where].max(axis=1, keepdims=True)
    paints = palette[frames.colors[np.nonzero(where)[0], index]]
    np.testing.assert_allclose(
      shown, paints / paints.max(axis=1, keepdims=True), atol=0.02
    )


def test_left_and_front_are_as_the_main_camera_sees_them():
  suite = envs.load("tabletop_spatial")
  assert "left cube" in suite.tasks[0].instruction
  world = suite.open([0], physics="mujoco", slots=8)
  for slot in range(8):
    world.reset(slot, 0, slot)
  seen = world.observe(range(8), ["main"], masks=True)
  for mask, qpos in zip(seen.masks[:, 0], world.qpos, strict=True):
    (row, column), (other_row, other_column) = (
      np.argwhere(mask == world.instances.index(name)).mean(axis=0)
      for name in ("cube_1", "cube_2")
    )
    x, other_x = scene.object_positions(qpos)[:2, 0]
    assert column < other_column
    assert abs(x - other_x) < 0.02 or (row > other_row) == (x > other_x)


def test_other_shapes_are_refused():
  geoms = raycast.Geoms(np.array([mujoco.mjtGeom.mjGEOM_MESH]), *[None] * 4)
  with pytest.raises(ValueError, match="not these geom types"):
    raycast.render(geoms, None, None, 8)
