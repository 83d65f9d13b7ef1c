"""The controller and the arm's dynamics, on random robots. No files needed."""

import jax
import mujoco
import numpy as np
import pytest

from vlatrace_jax.envs.physics import arm_dynamics
from vlatrace_jax.envs.physics import controller


def random_robot(rng):
  """Seven hinges, a welded hand and two sliding fingers."""
  spec = mujoco.MjSpec()

  def link(parent, joint=None):
    body = parent.add_body(pos=rng.uniform(-0.2, 0.2, 3), quat=rng.randn(4))
    body.add_geom(
      type=mujoco.mjtGeom.mjGEOM_BOX,
      size=rng.uniform(0.02, 0.1, 3),
      pos=rng.uniform(-0.1, 0.1, 3),
      quat=rng.randn(4),
      contype=0,
    )
    if joint is not None:
      body.add_joint(type=joint, axis=rng.randn(3), armature=rng.rand())
    return body

  body = spec.worldbody
  for _ in range(7):
    body = link(body, mujoco.mjtJoint.mjJNT_HINGE)
  hand = link(body)
  hand.add_site(name="grip", pos=rng.uniform(-0.1, 0.1, 3), quat=rng.randn(4))
  for _ in range(2):
    link(hand, mujoco.mjtJoint.mjJNT_SLIDE)
  return spec.compile()


def measured(seed):
  rng = np.random.RandomState(seed)
  model = random_robot(rng)
  data = mujoco.MjData(model)
  data.qpos, data.qvel = rng.uniform(-1, 1, (2, 9))
  data.qpos[0] = 0
  mujoco.mj_forward(model, data)
  robot = arm_dynamics.tree(model, "grip")
  with jax.default_matmul_precision("highest"):
    return (
      model,
      data,
      jax.jit(arm_dynamics.measure)(robot, data.qpos, data.qvel),
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_arms_dynamics_are_mujocos(seed):
  model, data, arm = measured(seed)
  mass = np.zeros((9, 9))
  for column, unit in zip(mass, np.eye(9), strict=True):
    mujoco.mj_mulM(model, data, column, unit)
  expected = controller.Arm(
    data.site_xpos[0],
    data.site_xmat[0].reshape(3, 3),
    *(value[:7] for value in (data.xanchor, data.xaxis, mass[:, :7])),
    *(value[:7] for value in (data.qfrc_bias, data.qpos, data.qvel)),
  )
  for ours, theirs in zip(arm, expected, strict=True):
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_no_turn_keeps_the_old_goal_and_any_turn_starts_from_the_hand():
  arm = jax.tree.map(np.float64, measured(0)[2])
  action = np.array([3.0, 0, 0, 0, 0, 0, 1])
  goal = controller.set_goal(arm, action, np.eye(3))
  np.testing.assert_allclose(goal.position - arm.position, [0.05, 0, 0])
  np.testing.assert_array_equal(goal.rotation, np.eye(3))
  goal = controller.set_goal(arm, action + 1e-9, np.eye(3))
  np.testing.assert_allclose(goal.rotation, arm.rotation, atol=1e-8)
