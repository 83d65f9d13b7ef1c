"""The arm's pose, mass matrix and bias force, in JAX.

The controller needs them in the middle of a step, where Warp cannot pause. On a
CPU, MJX's own JAX stages take 100 ms a call for this chain, and a second Warp
program takes longer than the whole scene's step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from scipy.spatial import transform

from vlatrace_jax.envs.physics import controller

_ARM = slice(controller.ARM_JOINTS)


class Tree(NamedTuple):
  """Bodies with at most one hinge or slide each, parents first.

  Attributes:
    parent: `[bodies]`.
    offset: From the parent, `[bodies, 3]`.
    rotation: From the parent, `[bodies, 3, 3]`.
    turns: The body's turn for a unit of each joint, `[bodies, 3, joints]`.
    slides: Its travel, likewise.
    mass: `[bodies]`.
    centre: Of mass, `[bodies, 3]`.
    inertia: About that centre, in the body's frame, `[bodies, 3, 3]`.
    moves: Whether each joint moves each body, `[bodies, joints]`.
    body_of_joint: `[joints]`.
    armature: `[joints]`.
    gravity: `[3]`.
  """

  parent: Any
  offset: Any
  rotation: Any
  turns: Any
  slides: Any
  mass: Any
  centre: Any
  inertia: Any
  moves: Any
  body_of_joint: Any
  armature: Any
  gravity: Any


def tree(model: mujoco.MjModel, site_name: str) -> Tree:
  """Describes a robot, with its grip site as a last, massless body."""
  hinge = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
  simple = model.nq == model.njnt and model.body_jntnum.max() == 1
  if not simple or model.jnt_pos.any() or model.qpos0.any():
    raise ValueError("Each joint must be a body's only one, and at its origin.")
  site = model.site(site_name)
  parent = np.append(model.body_parentid, site.bodyid)
  owns = np.arange(len(parent))[:, None] == model.jnt_bodyid
  moves = owns.copy()
  for body, above in enumerate(parent):
    moves[body] |= moves[above]
  axes = owns[:, None] * model.jnt_axis.T

  def matrices(wxyz: np.ndarray) -> np.ndarray:
    return transform.Rotation.from_quat(np.roll(wxyz, -1, 1)).as_matrix()

  principal = matrices(model.body_iquat)
  inertia = principal * model.body_inertia[:, None] @ principal.mT
  return Tree(
    parent=parent,
    offset=np.vstack([model.body_pos, site.pos]),
    rotation=matrices(np.vstack([model.body_quat, site.quat])),
    turns=axes * hinge,
    slides=axes * ~hinge,
    mass=np.append(model.body_mass, 0),
    centre=np.vstack([model.body_ipos, np.zeros(3)]),
    inertia=np.concatenate([inertia, np.zeros((1, 3, 3))]),
    moves=moves,
    body_of_joint=model.jnt_bodyid.copy(),
    armature=model.dof_armature.copy(),
    gravity=model.opt.gravity.copy(),
  )


def measure(robot: Tree, qpos: jax.Array, qvel: jax.Array) -> controller.Arm:
  """Returns what the controller needs, given the robot's joints."""

  def velocities(qpos: jax.Array) -> tuple[Any, Any]:
    origins, frames = _poses(robot, qpos)
    anchors = origins[robot.body_of_joint]
    axes = jnp.einsum("bik,bkj->ji", frames, robot.turns)
    slide_axes = jnp.einsum("bik,bkj->ji", frames, robot.slides)
    centres = origins + jnp.einsum("bik,bk->bi", frames, robot.centre)
    # Jacobians of each body's centre, `[bodies, joints, 3]`.
    linear = jnp.cross(axes, centres[:, None] - anchors) + slide_axes
    linear, angular = (
      robot.moves[..., None] * jacobian for jacobian in (linear, axes)
    )
    rest = origins, frames, anchors, axes, linear, angular
    return (qvel @ linear, qvel @ angular), rest

  # How the velocities change while no joint accelerates.
  (_, angular_velocity), (acceleration, angular_acceleration), rest = jax.jvp(
    velocities, (qpos,), (qvel,), has_aux=True
  )
  origins, frames, anchors, axes, linear, angular = rest
  inertia = frames @ robot.inertia @ frames.mT
  force = robot.mass[:, None] * (acceleration - robot.gravity)
  torque = jnp.einsum("bik,bk->bi", inertia, angular_acceleration)
  torque += jnp.cross(
    angular_velocity, jnp.einsum("bik,bk->bi", inertia, angular_velocity)
  )
  bias = jnp.einsum("bji,bi->j", linear, force)
  bias += jnp.einsum("bji,bi->j", angular, torque)
  mass = robot.mass[:, None, None] * linear @ linear.mT
  mass = (mass + angular @ inertia @ angular.mT).sum(axis=0)
  return controller.Arm(
    position=origins[-1],
    rotation=frames[-1],
    anchors=anchors[_ARM],
    axes=axes[_ARM],
    mass=(mass + jnp.diag(robot.armature))[_ARM, _ARM],
    bias=bias[_ARM],
    angles=qpos[_ARM],
    speeds=qvel[_ARM],
  )


def _poses(robot: Tree, qpos: jax.Array) -> tuple[jax.Array, jax.Array]:
  """Returns each body's origin and orientation in the world."""
  # Rodrigues' formula about a fixed axis, which is smooth at an angle of zero.
  angle = (jnp.abs(robot.turns).sum(axis=1) > 0) @ qpos
  skew = jnp.cross(jnp.eye(3), robot.turns.sum(axis=-1)[:, None])
  sin, cos = jnp.sin(angle)[:, None, None], jnp.cos(angle)[:, None, None]
  turned = robot.rotation @ (jnp.eye(3) + sin * skew + (1 - cos) * skew @ skew)
  slid = robot.offset + (robot.rotation @ robot.slides) @ qpos

  def place(body: jax.Array, poses: Any) -> Any:
    origin, frame = (pose[robot.parent[body]] for pose in poses)
    return (
      poses[0].at[body].set(origin + frame @ slid[body]),
      poses[1].at[body].set(frame @ turned[body]),
    )

  return jax.lax.fori_loop(1, len(slid), place, (slid, turned))
