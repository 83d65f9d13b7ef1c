"""Culled and retouched pictures against those of MuJoCo's own renderer."""

from concurrent import futures
import contextlib
import dataclasses
import pathlib
import signal
from xml.etree import ElementTree

import mujoco
import numpy as np
import pytest

from tests import clients
from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.rendering import coverage
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.envs.rendering import views

SIZE = 96
FOUR_SAMPLES = (2, 0, 3, 1)


def ring(steps):
  """Returns a torus's points, texture coordinates and triangles."""
  grid = np.indices((steps, steps)).reshape(2, -1)
  around, tube = grid * 2 * np.pi / steps
  reach = 0.1 + 0.05 * np.cos(tube)
  points = [reach * np.cos(around), reach * np.sin(around), 0.05 * np.sin(tube)]
  a, b, c, d = (
    (grid[0] + i) % steps * steps + (grid[1] + j) % steps
    for i, j in [(0, 0), (1, 0), (1, 1), (0, 1)]
  )
  return (
    np.transpose(points),
    grid.T / steps,
    np.hstack([[a, b, c], [a, c, d]]).T,
  )


def playroom(light='castshadow="false"'):
  """Returns a stage with every shape, pass and way of mapping a texture."""
  points, texels, faces = (" ".join(map(str, it.ravel())) for it in ring(40))
  things = [
    'type="mesh" mesh="mapped" material="flat"',
    'type="mesh" mesh="bare" material="flat"',
    'type="mesh" mesh="bare" material="cube"',
    'type="mesh" mesh="bare" rgba="0 1 0 .4"',
    'type="capsule" size=".04 .1" material="flat"',
    'type="cylinder" size=".06 .1" material="cube"',
    'type="ellipsoid" size=".05 .1 .07" material="glow"',
    'type="box" size=".1 .1 .02" rgba="0 0 1 .3"',
  ]
  bodies = "".join(
    f'<body name="b{i}" pos="{i / 10 - 0.35} {i % 3 / 8} .6"><freejoint/>'
    f"<geom {geom}/></body>"
    for i, geom in enumerate(things)
  )
  checks = (
    'builtin="checker" width="32" height="32" rgb1="1 .5 0" rgb2="0 .5 1"'
  )
  xml = f"""<mujoco>
    <default><geom group="1" contype="0" conaffinity="0"/></default>
    <visual>
      <global offwidth="{SIZE}" offheight="{SIZE}"/><quality shadowsize="64"/>
    </visual>
    <asset>
      <texture type="skybox" {checks}/>
      <texture name="flat" type="2d" {checks}/>
      <texture name="cube" type="cube" {checks}/>
      <material name="flat" texture="flat" texrepeat="3 2"/>
      <material name="even" texture="flat" texuniform="true"/>
      <material name="cube" texture="cube" texuniform="true" specular=".9"/>
      <material name="glow" emission=".4" rgba="1 0 1 1"/>
      <material name="mirror" reflectance=".5" rgba=".3 .3 .3 1"/>
      <mesh name="mapped" vertex="{points}" face="{faces}" texcoord="{texels}"/>
      <mesh name="bare" vertex="{points}" face="{faces}"/>
    </asset>
    <worldbody>
      <light pos="1 0 3" dir="-.2 0 -1" {light}/>
      <light directional="true" dir="0 1 -1" castshadow="false"/>
      <camera name="fixed" pos="0 -1.2 1.1" euler="65 0 0"/>
      <geom type="plane" size="2 1.5 .2" material="even"/>
      <geom type="box" size=".5 .4 .02" pos="0 0 .3" material="cube"/>
      <body name="stove">
        <geom type="box" size=".25 .2 .02" material="mirror"/>
        <site name="lamp" type="cylinder" size=".05 .03" rgba="1 0 0 1"/>
      </body>
      {bodies}
      <body pos="0 0 1"><freejoint/><geom size=".01" group="0"/>
        <camera name="held" fovy="75"/>
      </body>
    </worldbody>
  </mujoco>"""
  values = {f"b{i}": i + 1 for i in range(len(things))} | {"stove": 200}
  return messages.VisualScene(xml, SIZE, ("stove",), ("lamp",), values)


def playroom_shots(count):
  """Moves one thing at a time, and the held camera anywhere."""
  rng = np.random.default_rng(0)
  poses = mujoco.MjModel.from_xml_string(playroom().xml).qpos0.reshape(-1, 7)
  for step in range(count):
    moved = step % (len(poses) - 1)
    for body in (moved, -1):
      poses[body, :3] = rng.uniform([-0.5, -0.4, -0.1], [0.5, 0.4, 0.9])
      poses[body, 3:] = rng.normal(size=4)
    if step % 3 == 0:  # Close enough for the near plane to cut.
      poses[-1, :3] = poses[moved, :3] + rng.normal(size=3) * 0.05
    elif step % 3 == 1:  # Looking down on the mirror.
      poses[-1] = (*poses[-1, :2] / 2, 0.9, 1, *rng.normal(size=3) * 0.1)
    for camera in ("fixed", "held"):
      yield messages.Request(
        camera,
        poses.flatten(),
        np.array([[step // 16 * 0.05, 0, 0.34]]),
        np.eye(4)[:1],
        np.array([step // 20 % 2 == 0]),
        mask=True,
        colours={1: (1, 1, 0)}
        if step % 7 == 6
        else {200: (0, 1, 1)}
        if step == 9
        else {},
        series=0,
      )


@pytest.fixture
def software():
  try:
    found = pool.find_backend(pool.requested_backend())
  except errors.UserError as error:
    pytest.skip(f"No OpenGL: {error}")
  if not pool.is_software(found["renderer"]):
    pytest.skip("Only software rendering culls.")


def drawn(stage, shots, *, cull, culls=None, workers=1):
  """Returns RGB and mask as four channels."""
  painters = pool.Pool(stage, most_workers=workers, cull=cull)
  with contextlib.closing(painters):
    assert painters.describe()["culls"] == (cull if culls is None else culls)
    return np.array(
      [np.dstack([it.rgb, it.mask]) for it in painters.draw(shots)]
    )


@pytest.mark.usefixtures("software")
def test_pictures_are_mujocos_whatever_was_drawn_before():
  stage, shots = playroom(), list(playroom_shots(36))
  shots += shots[-2:]  # Nothing changes.
  theirs = drawn(stage, shots, cull=False)
  assert set(theirs[..., 3].ravel()) == {0, *stage.mask_values.values()}
  order = np.random.default_rng(1).permutation(len(shots))[:30]
  mixed = [dataclasses.replace(shots[i], series=i % 3) for i in order]
  ours = drawn(stage, shots + mixed, cull=True)
  np.testing.assert_array_equal(ours, [*theirs, *theirs[order]])


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.usefixtures("software")
def test_pictures_keep_their_order_whichever_worker_draws_them():
  # All are of one series, so the second worker takes them from the first.
  stage, shots = playroom(), list(playroom_shots(10))
  alone, shared = (drawn(stage, shots, cull=True, workers=n) for n in (1, 2))
  np.testing.assert_array_equal(shared, alone)


def stall(renderer, seconds):
  (worker,) = renderer._workers
  worker._process.send_signal(signal.SIGSTOP)
  worker.allow(seconds)
  return worker._process


@pytest.mark.usefixtures("software")
def test_a_stalled_worker_is_replaced_and_does_not_hold_up_closing(caplog):
  shots = list(playroom_shots(3))
  renderer = pool.Pool(playroom(), most_workers=1)
  with futures.ThreadPoolExecutor(1) as thread, contextlib.closing(renderer):
    before = [image.rgb for image in renderer.draw(shots)]
    first = stall(renderer, seconds=0.1)
    after = [image.rgb for image in renderer.draw(shots)]
    np.testing.assert_array_equal(after, before)
    assert "is replaced" in caplog.text
    second = stall(renderer, seconds=3600)
    drawing = thread.submit(renderer.draw, shots)
    clients.until(renderer._drawing.locked)
  assert drawing.exception() is not None
  assert first.poll() == second.poll() == -signal.SIGKILL


@pytest.mark.usefixtures("software")
def test_a_renderer_that_keeps_stalling_is_an_error(monkeypatch):
  monkeypatch.setattr(pool, "_MOST_STALLS_IN_A_ROW", 1)
  with contextlib.closing(pool.Pool(playroom(), most_workers=1)) as renderer:
    stall(renderer, seconds=0.1)
    (worker,) = renderer._workers
    with pytest.raises(errors.UserError, match="does not answer"):
      worker.receive()
    with pytest.raises(errors.UserError, match="does not answer"):
      renderer.draw(list(playroom_shots(1)))


@pytest.mark.usefixtures("software")
def test_a_stage_with_shadows_is_left_to_mujoco():
  painters = pool.Pool(playroom(light=""), most_workers=1)
  with contextlib.closing(painters):
    assert not painters.describe()["culls"]


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.usefixtures("software")
def test_a_culler_that_draws_wrongly_is_not_used(tmp_path, monkeypatch):
  # As if a release of MuJoCo had renumbered its display lists.
  (tmp_path / "sitecustomize.py").write_text(
    "from vlatrace_jax.envs.rendering import shapes\n"
    "shapes._LISTS[shapes.BOX] = 0\n"
  )
  root = pathlib.Path(__file__).parents[1]
  stage, shots = playroom(), list(playroom_shots(1))
  theirs = drawn(stage, shots, cull=False)
  monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{root}")
  ours = drawn(stage, shots, cull=True, culls=False)
  np.testing.assert_array_equal(ours, theirs)


def camera(samples, wanted=None):
  """Returns a view from the origin along -z."""
  half = SIZE / 2
  matrix = np.array([[SIZE, 0, -half, 0], [0, SIZE, -half, 0], [0, 0, -1, 0]])
  wanted = np.ones((SIZE, SIZE), bool) if wanted is None else wanted
  return views.View(matrix, 0.01, wanted, samples)


def nearest_triangles(triangles, view):
  """Returns which of `[triangles, 3, 3]` the wanted samples see."""
  cells = len(view.samples)
  rows, columns = np.nonzero(view.wanted)
  found = set()
  for column, row in enumerate(view.samples):
    at = [columns + (column + 0.5) / cells, rows + (row + 0.5) / cells]
    rays = np.linalg.solve(view.matrix[:, :3], [*at, np.ones(len(rows))])
    weights = np.linalg.inv(triangles.transpose(0, 2, 1)) @ rays
    met = (weights >= 0).all(axis=1) & (np.linalg.det(triangles) < 0)[:, None]
    closeness = np.where(met, weights.sum(axis=1), 0)
    found |= set(closeness.argmax(axis=0)[met.any(axis=0)])
  return found


@pytest.mark.parametrize("samples", [(0,), FOUR_SAMPLES])
def test_every_triangle_that_shows_is_kept_and_few_others(samples):
  rng = np.random.default_rng(0)
  points, _, corners = ring(36)
  surface = coverage.Surface.of(points, corners)
  wanted = np.zeros((SIZE, SIZE), bool)
  wanted[38:52, 40:58] = True
  view = camera(samples, wanted)
  poses = np.tile(np.eye(4), (2, 1, 1))
  for pose, depth in zip(poses, (2.0, 1.7), strict=True):
    pose[:3, :3] = np.linalg.qr(rng.normal(size=(3, 3))).Q
    pose[:3, :3] *= np.linalg.det(pose)
    pose[:3, 3] = *rng.normal(size=2) * 0.03, -depth
  placed = [(points @ it[:3, :3].T + it[:3, 3])[corners] for it in poses]
  shown = nearest_triangles(np.concatenate(placed), view)

  def kept(solid):
    parts = [coverage.PosedSurface(surface, pose, solid) for pose in poses]
    far, near = coverage.visible(parts, view)
    return {*far, *(near + len(corners))}

  assert len(shown) > 100
  assert shown <= kept(solid=True) < kept(solid=False)
  assert len(kept(solid=True)) < 1.25 * len(shown)


def test_a_box_hides_only_what_is_wholly_behind_it():
  poses = np.tile(np.eye(4), (5, 1, 1))
  poses[:, :3, 3] = [
    (0, 0, -1),
    (0, 0, -2),
    (0.4, 0, -2),
    (0, 0, -0.5),
    (0, 0, 1),
  ]
  sizes = np.array([(0.2, 0.2, 0.01), *[(0.05,) * 3] * 4])
  view = views.with_occluder(camera((0,)), poses[:1], sizes[:1])
  corners = views.box_corners(poses, np.pad(sizes, [(0, 0), (3, 0)]))
  shows = [view.wanted[it].any() for it in views.outlines(corners, view)]
  assert shows == [True, False, True, True, False]


def libero_case(suite, task, moments):
  """Returns a task's stage, and shots with its arm and things moved about."""
  rng = np.random.default_rng(task)
  with contextlib.closing(
    suite.open([task], physics="mujoco", slots=1)
  ) as world:
    model, layout = world.model, mjcf.Layout.of(suite._problem(task))
  stage = messages.VisualScene(
    scene.visual_xml(mjcf.assemble(layout, suite.sources), layout),
    scene.IMAGE_SIZE,
    tuple(scene.root_body(name) for name, _ in layout.fixtures),
    tuple(scene.burners(layout)),
    scene.instance_of_body(model, layout),
  )
  start, shots = suite.start(task, 0), []
  lit = np.ones(len(stage.switched_sites), bool)
  for _ in range(moments):
    qpos = start.qpos.copy()
    qpos[:7] += rng.normal(size=7) * 0.25
    qpos[rng.integers(9, model.nq)] += 0.1
    shots += [
      messages.Request(
        name, qpos, start.fixture_pos, start.fixture_quat, lit, True, series=0
      )
      for name in scene.CAMERAS.values()
    ]
  return stage, shots


@libero_files.needed
@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.usefixtures("software")
@pytest.mark.parametrize("name", catalog.MAX_STEPS)
def test_liberos_scenes_are_drawn_as_mujoco_draws_them(name):
  suite = envs.load(name)
  for task, *_ in suite.group_by_scene(range(len(suite.tasks))):
    stage, shots = libero_case(suite, task, 4)
    ours, theirs = (drawn(stage, shots, cull=it) for it in (True, False))
    assert (ours != theirs).any(axis=-1).sum(axis=(1, 2)).max() <= 2


@libero_files.needed
def test_the_textures_that_are_left_out_belong_to_nothing_drawn():
  suite = envs.load("libero_10")
  layout = mjcf.Layout.of(suite._problem(0))
  assembly = mjcf.assemble(layout, suite.sources)

  def textures(root):
    of = {it.get("name"): it.get("texture") for it in root.iter("material")}
    files = {it.get("name"): it.get("file") for it in root.iter("texture")}
    geoms = root.iterfind(".//geom[@group='1'][@material]")
    return [
      files[of[it.get("material")]] for it in geoms if of[it.get("material")]
    ], files

  before, all_files = textures(assembly.root)
  after, files = textures(
    ElementTree.fromstring(scene.visual_xml(assembly, layout))
  )
  assert after == before
  assert files.keys() < all_files.keys()
  assert None in files  # The sky has no name.
