"""Poses all bodies at once, in a few products of 4 x 4 matrices.

`mjx.kinematics` unrolls the tree. For the Panda's chain, XLA's CPU backend
fuses that into a program that takes seconds a call, and is slow to compile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.spatial import transform
import mujoco
import numpy as np

_JOINT = mujoco.mjtJoint


class Frames(NamedTuple):
  """Where a model's bodies and joints are.

  Attributes:
    bodies: Each body's transform to the world, `[bodies, 4, 4]`.
    joints: Likewise for each joint, once it has moved.
    travel: How far each slide joint has moved, in its own frame.
  """

  bodies: jax.Array
  joints: jax.Array
  travel: jax.Array

  def place(self, body: Any, pos: Any, quat: Any) -> tuple[Any, Any]:
    """Returns the positions and rotations of things fixed to some bodies."""
    placed = self.bodies[body] @ _frames(pos, quat)
    return placed[:, :3, 3], placed[:, :3, :3]


def frames(model: Any, qpos: jax.Array) -> Frames:
  """Poses a model of MuJoCo or MJX. Mocap bodies stay where it has them."""
  free, ball, slide, hinge = (
    (model.jnt_type == int(kind))[:, None]
    for kind in (
      _JOINT.mjJNT_FREE,
      _JOINT.mjJNT_BALL,
      _JOINT.mjJNT_SLIDE,
      _JOINT.mjJNT_HINGE,
    )
  )
  own = np.minimum(model.jnt_qposadr[:, None] + np.arange(7), model.nq - 1)
  values = qpos[own]
  moved = values[:, :1] - model.qpos0[own[:, :1]]
  half = moved * hinge / 2
  turn = jnp.hstack([jnp.cos(half), jnp.sin(half) * model.jnt_axis])
  turn = jnp.where(free, values[:, 3:], jnp.where(ball, values[:, :4], turn))
  pivot = model.jnt_pos - jnp.matvec(_matrix(turn), model.jnt_pos)
  travel = moved * slide * model.jnt_axis
  shift = jnp.where(free, values[:, :3], pivot + travel)

  # A tree of frames: each body's offset from its parent, then its joints.
  bodies, joints = np.arange(model.nbody), model.nbody + np.arange(model.njnt)
  last = model.nbody + model.body_jntadr + model.body_jntnum - 1
  last = np.where(model.body_jntnum > 0, last, bodies)
  leads = model.body_jntadr[model.jnt_bodyid] == np.arange(model.njnt)
  above = np.where(leads, model.jnt_bodyid, joints - 1) * ~free[:, 0]
  above = np.concatenate([last[model.body_parentid], above])
  tree = _frames(
    jnp.vstack([model.body_pos, shift]), jnp.vstack([model.body_quat, turn])
  )
  # Each round doubles how many ancestors a frame has been composed with.
  while above.any():
    tree, above = tree[above] @ tree, above[above]
  return Frames(tree[last], tree[joints], travel)


def pose(model: Any, data: Any) -> Any:
  """Fills in what `mjx.kinematics` does, but for `xquat`, without mocap."""
  posed = frames(model, data.qpos)
  bodies = np.arange(model.nbody)
  xipos, ximat = posed.place(bodies, model.body_ipos, model.body_iquat)
  geoms = posed.place(model.geom_bodyid, model.geom_pos, model.geom_quat)
  sites = posed.place(model.site_bodyid, model.site_pos, model.site_quat)
  origin, rotation = posed.joints[:, :3, 3], posed.joints[:, :3, :3]
  return data.replace(
    xpos=posed.bodies[:, :3, 3],
    xmat=posed.bodies[:, :3, :3],
    xipos=xipos,
    ximat=ximat,
    xanchor=origin + jnp.matvec(rotation, model.jnt_pos - posed.travel),
    xaxis=jnp.matvec(rotation, model.jnt_axis),
    geom_xpos=geoms[0],
    geom_xmat=geoms[1],
    site_xpos=sites[0],
    site_xmat=sites[1],
  )


def _matrix(wxyz: jax.Array) -> jax.Array:
  return transform.Rotation.from_quat(jnp.roll(wxyz, -1, -1)).as_matrix()


def _frames(position: jax.Array, wxyz: jax.Array) -> jax.Array:
  top = jnp.concatenate([_matrix(wxyz), position[..., None]], axis=-1)
  return jnp.pad(top, [(0, 0), (0, 1), (0, 0)]).at[:, 3, 3].set(1)
