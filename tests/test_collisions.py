"""The stages that `--physics=mjx` brings, against MuJoCo's. No files needed."""

import functools

import jax
import mujoco
from mujoco import mjx
import numpy as np
import pytest
from scipy.spatial import transform

from vlatrace_jax import errors
from vlatrace_jax.envs.physics import colliders
from vlatrace_jax.envs.physics import collisions
from vlatrace_jax.envs.physics import kinematics
from vlatrace_jax.envs.physics import shapes

BOXES, WEDGES = range(8), range(8, 13)
CAPACITY = collisions.Capacity(
  near_pairs=20, box_pairs=5, hull_pairs=4, contacts=12
)
_BOX = '<body><freejoint/><geom type="box" size=".03 .02 .01"/></body>'
_WEDGE = '<body><freejoint/><geom type="mesh" mesh="wedge"/></body>'
MODEL = mujoco.MjModel.from_xml_string(f"""
<mujoco><asset><mesh name="wedge" scale=".01 .01 .01"
  vertex="-3 -2 -1  3 -2 -1  3 2 -1  -3 2 -1  -2 0 2  2 0 2"/></asset>
<worldbody>{_BOX * len(BOXES)}{_WEDGE * len(WEDGES)}</worldbody></mujoco>""")


SHAPES = shapes.simplify(MODEL)
find = jax.jit(functools.partial(collisions.find, capacity=CAPACITY))


def placed(poses):
  """Places some bodies, with the others far apart."""
  data = mujoco.MjData(MODEL)
  data.qpos[::7] = 1 + np.arange(MODEL.ngeom)
  for body, pose in poses.items():
    data.qpos[7 * body :][: len(pose)] = pose
  mujoco.mj_kinematics(MODEL, data)
  mujoco.mj_collision(MODEL, data)
  return data


def collide(poses):
  """Returns our contacts, the overflow, and MuJoCo's data."""
  data = placed(poses)
  found, overflow = jax.device_get(
    find(
      SHAPES,
      data.geom_xpos,
      data.geom_xmat.reshape(-1, 3, 3),
      MODEL.geom_margin,
    )
  )
  real = found.distance < 0
  return jax.tree.map(lambda it: it[real], found), overflow, data


@pytest.mark.parametrize("pair", [(0, 1), (8, 0)], ids=["boxes", "mesh"])
def test_shapes_that_barely_meet_touch_where_they_do_in_mujoco(pair):
  rng = np.random.RandomState(0)
  for _ in range(50):
    turns = transform.Rotation.random(2, rng).as_quat()
    way = rng.randn(3) / 100

    def poses(apart, turns=turns, way=way):
      return {pair[0]: [0, 0, 0, *turns[0]], pair[1]: [*apart * way, *turns[1]]}

    near, far = 0, 100
    for _ in range(16):
      middle = (near + far) / 2
      sunk = (placed(poses(middle)).contact.dist < -1e-4).any()
      near, far = (middle, far) if sunk else (near, middle)
    found, overflow, data = collide(poses(near))
    assert not overflow
    ours, theirs = found.distance.argmin(), data.contact.dist.argmin()
    theirs = data.contact[theirs]
    sign = 1 if found.geom[ours, 0] == theirs.geom[0] else -1
    assert found.distance[ours] == pytest.approx(theirs.dist, abs=3e-5)
    assert sign * found.normal[ours] @ theirs.frame[:3] > 0.99
    for geom in pair:
      rotation = data.geom_xmat[geom].reshape(3, 3)
      point = (found.position[ours] - data.geom_xpos[geom]) @ rotation
      point = np.append(point - SHAPES.centre[geom], 1)
      assert -2e-4 < (SHAPES.hull.planes[geom] @ point).max() < 5e-5
    assert not collide(poses(near * 1.05))[0].distance.size


def test_a_box_that_lies_across_another_rests_on_the_overlaps_corners():
  found, _, _ = collide({0: [0, 0, 0], 1: [0, 0, 0.0199, 1, 0, 0, 1]})
  np.testing.assert_allclose(found.distance, [-1e-4] * 4, atol=1e-7)
  corners = [[x, y, 0.00995] for x in (-0.02, 0.02) for y in (-0.02, 0.02)]
  np.testing.assert_allclose(
    sorted(found.position.round(6).tolist()), corners, atol=1e-6
  )
  np.testing.assert_allclose(found.normal, [[0, 0, 1]] * 4, atol=1e-6)


def stack(count):
  """Each pair of neighbours has four contacts."""
  return {it: [it / 1e3, it / 1e3, 0.0199 * it] for it in BOXES[:count]}


def chain(count):
  """Boxes that stand on one corner each, so each pair has one contact."""
  tilt = transform.Rotation.from_euler("xy", [0.5, 0.5])
  turn = tilt.as_quat(scalar_first=True)
  rise = np.abs(tilt.as_matrix()[2]) @ MODEL.geom_size[0] + 0.0099
  return {
    it: [
      0.01 * (it % 2 == 0),
      0,
      rise * it,
      *(turn if it % 2 else [1, 0, 0, 0]),
    ]
    for it in BOXES[:count]
  }


def row(count):
  """Wedges along a line, with a box at its end."""
  bodies = [*WEDGES, *BOXES][:count]
  return {body: [0.0595 * at, 0, 0] for at, body in enumerate(bodies)}


@pytest.mark.parametrize(
  ("arrange", "fits", "contacts"), [(stack, 4, 12), (chain, 6, 5), (row, 5, 4)]
)
def test_each_buffer_holds_its_size_and_reports_one_more(
  arrange, fits, contacts
):
  found, overflow, _ = collide(arrange(fits))
  assert (len(found.distance), overflow) == (contacts, False)
  assert collide(arrange(fits + 1))[1]


def test_too_many_near_pairs_are_reported_though_none_touches():
  # Thin slanted sheets, side by side.
  simple = SHAPES._replace(half=SHAPES.half * [10, 0.01, 1])
  turn = transform.Rotation.from_euler("z", np.pi / 4).as_matrix()
  for count, pairs in [(6, 15), (7, 21)]:
    apart = np.where(np.arange(13) < count, 0.002, 1) * np.arange(13)
    found, overflow = find(
      simple,
      apart[:, None] * turn[:, 1],
      [turn] * np.ones((13, 1, 1)),
      MODEL.geom_margin,
    )
    assert (found.distance == colliders.APART).all()
    assert overflow == (pairs > CAPACITY.near_pairs)


@pytest.mark.parametrize("kind", ["sphere", "capsule", "cylinder", "ellipsoid"])
def test_a_round_shape_becomes_a_hull_just_inside_it(kind):
  geom = f'<geom type="{kind}" size=".02 .03 .025"/>'
  model = mujoco.MjModel.from_xml_string(
    f"<mujoco><worldbody>{geom}</worldbody></mujoco>"
  )
  data = mujoco.MjData(model)
  mujoco.mj_forward(model, data)
  simple = shapes.simplify(model)
  (planes,), (centre,) = simple.hull.planes, simple.centre
  for way in transform.Rotation.random(200, 0).apply([1.0, 0, 0]):
    true = mujoco.mj_ray(model, data, centre, way, None, 1, -1, None)
    outside = (planes @ np.append(true * way, 1)).max()
    assert -1e-9 < outside < 0.2 * 0.02


def test_rolling_friction_is_refused():
  body = '<body name="ball"><geom size="1" condim="6"/></body>'
  xml = f"<mujoco><worldbody>{body}</worldbody></mujoco>"
  with pytest.raises(errors.UserError, match=r"rolling friction.* ball"):
    shapes.simplify(mujoco.MjModel.from_xml_string(xml))


def test_poses_are_mujocos_with_every_kind_of_joint():
  rng, spec = np.random.RandomState(0), mujoco.MjSpec()
  bodies, joint = [spec.worldbody], mujoco.mjtJoint
  hinge, slide = joint.mjJNT_HINGE, joint.mjJNT_SLIDE
  for parent, kinds in [
    (0, [joint.mjJNT_FREE]),
    (1, [hinge, slide, hinge]),
    (2, []),
    (3, [joint.mjJNT_BALL]),
    (0, []),
    (5, [slide]),
  ]:
    body = bodies[parent].add_body(pos=rng.randn(3), quat=rng.randn(4))
    body.add_geom(
      size=[0.1] * 3, pos=rng.randn(3), quat=rng.randn(4), contype=0
    )
    body.add_site(pos=rng.randn(3), quat=rng.randn(4))
    for kind in kinds:
      if kind in (hinge, slide):
        body.add_joint(type=kind, pos=rng.randn(3), axis=rng.randn(3), ref=0.3)
      else:
        body.add_joint(type=kind, pos=rng.randn(3) * (parent > 0))
    bodies.append(body)
  model = spec.compile()
  model.geom_conaffinity[:] = 0
  data = mujoco.MjData(model)
  data.qpos = rng.randn(model.nq)
  mujoco.mj_kinematics(model, data)
  blank = mjx.make_data(model, impl="jax").replace(qpos=np.float32(data.qpos))
  with jax.default_matmul_precision("highest"):
    ours = jax.jit(kinematics.pose)(mjx.put_model(model, impl="jax"), blank)
  names = (
    "xpos xmat xipos ximat xanchor geom_xpos geom_xmat site_xpos site_xmat"
  )
  for name in names.split():
    np.testing.assert_allclose(
      getattr(ours, name).ravel(), getattr(data, name).ravel(), atol=2e-5
    )
  # A free or a ball joint has no axis.
  np.testing.assert_allclose(
    ours.xaxis[np.r_[1:4, 5]], data.xaxis[np.r_[1:4, 5]], atol=2e-5
  )
