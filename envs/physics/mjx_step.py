"""One substep on MJX's JAX backend, with a pause for the controller.

MJX does the dynamics, the constraints' rows and the integration. `kinematics`,
`collisions` and `cone_solver` stand in for its other stages, and say why.
"""

import contextlib
import copy
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from vlatrace_jax.envs.physics import collisions
from vlatrace_jax.envs.physics import cone_solver
from vlatrace_jax.envs.physics import kinematics
from vlatrace_jax.envs.physics import shapes as shapes_lib

# MJX prints a complaint when Warp is missing, though nothing here needs it.
with contextlib.redirect_stdout(io.StringIO()):
  from mujoco import mjx

_NO_FRICTION = mujoco.mjMINMU
# The least `condim` that has sliding, torsional and rolling friction.
_FRICTION_FROM = np.array([3, 4, 6])


class SharedModel(NamedTuple):
  """What all slots share.

  Attributes:
    model: The scene, in which MJX itself sees nothing that collides.
    blank: Data whose every field is yet to be computed.
    shapes: What does collide.
    priority: Of each geom.
    condim: Each geom's contact dimension.
    sensed: Whether each geom is on either side of each contact sensor,
      `[2, sensors, geoms]`.
  """

  model: Any
  blank: Any
  shapes: shapes_lib.Shapes
  priority: Any
  condim: Any
  sensed: Any


def prepare(model: mujoco.MjModel) -> SharedModel:
  """Converts a model whose sensors all count contacts between subtrees."""
  shapes = shapes_lib.simplify(model)
  below = np.eye(model.nbody, dtype=bool)
  for body, parent in enumerate(model.body_parentid):
    below[:, body] |= below[:, parent]
  sensed = below[np.stack([model.sensor_objid, model.sensor_refid])]
  bare = copy.copy(model)
  bare.geom_contype[:] = bare.geom_conaffinity[:] = 0
  # MJX refuses these sensors, though its stage for them is never run.
  bare.sensor_type[:] = mujoco.mjtSensor.mjSENS_CLOCK
  bare.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
  return SharedModel(
    mjx.put_model(bare, jax.local_devices()[0], impl="jax"),
    mjx.make_data(bare, jax.local_devices()[0], impl="jax"),
    shapes,
    model.geom_priority.copy(),
    model.geom_condim.copy(),
    sensed[..., model.geom_bodyid],
  )


def before_control(scene: SharedModel, qpos: jax.Array, qvel: jax.Array) -> Any:
  """Returns data with the poses, the mass matrix and the bias force."""
  data = scene.blank.replace(qpos=qpos, qvel=qvel)
  for stage in (
    kinematics.pose,
    mjx.com_pos,
    mjx.crb,
    mjx.factor_m,
    mjx.transmission,
    mjx.fwd_velocity,
  ):
    data = stage(scene.model, data)
  return data


def after_control(
  scene: SharedModel,
  data: Any,
  warmstart: jax.Array,
  capacity: collisions.Capacity,
) -> tuple[Any, jax.Array, jax.Array]:
  """Finishes the substep.

  Args:
    scene: The scene.
    data: From `before_control`, with its `ctrl` set.
    warmstart: The last substep's acceleration.
    capacity: The sizes of the contacts' buffers.

  Returns:
    The new data, the sensors' counts, and whether a buffer overflowed.
  """
  model = scene.model
  found, overflow = collisions.find(
    scene.shapes, data.geom_xpos, data.geom_xmat, model.geom_margin, capacity
  )
  contact = _with_materials(scene, found)
  data = mjx.make_constraint(
    model, data.tree_replace({"_impl.contact": contact})
  )
  data = mjx.fwd_acceleration(model, mjx.fwd_actuation(model, data))
  rows, mass = data._impl, mjx.full_m(model, data)
  problem = cone_solver.Problem(
    mass=mass,
    free=data.qacc_smooth,
    jacobian=rows.efc_J,
    wanted=rows.efc_aref,
    stiffness=rows.efc_D,
    friction_loss=rows.efc_frictionloss[: rows.nf + rows.nl],
    slope=contact.friction[:, 0] / jnp.sqrt(model.opt.impratio),
  )
  qacc = cone_solver.solve(problem, warmstart)
  # Not the sum of the rows' forces, whose rounding would shake light objects.
  force = mass @ qacc - data.qfrc_smooth
  data = mjx.euler(model, data.replace(qacc=qacc, qfrc_constraint=force))
  first, second = scene.sensed[..., found.geom]
  between = (first & second[..., ::-1]).any(axis=-1)
  counts = (between & (contact.dist < contact.includemargin)).sum(axis=-1)
  return data, counts, overflow


def _with_materials(scene: SharedModel, found: collisions.Contacts) -> Any:
  """Mixes each contact's two geoms' parameters, as MuJoCo does."""
  model, geoms = scene.model, found.geom
  priority = scene.priority[geoms]
  geoms = jnp.where(priority < priority[:, ::-1], geoms[:, ::-1], geoms)
  friction = model.geom_friction[geoms].max(axis=1)
  friction *= scene.condim[geoms].max(axis=1)[:, None] >= _FRICTION_FROM
  solref = model.geom_solref[geoms]
  standard = (solref[..., :1] > 0).all(axis=1)
  normal = found.normal
  aside = jnp.where(jnp.abs(normal[:, 1:2]) < 0.5, jnp.eye(3)[1], jnp.eye(3)[2])
  tangent = jnp.cross(normal, aside)
  tangent /= jnp.maximum(jnp.linalg.norm(tangent, axis=1, keepdims=True), 0.1)
  size = len(geoms)
  return mjx.Contact(
    dist=found.distance,
    pos=found.position,
    frame=jnp.stack([normal, tangent, jnp.cross(normal, tangent)], axis=1),
    includemargin=model.geom_margin[found.geom].sum(axis=1),
    friction=jnp.maximum(friction, _NO_FRICTION)[:, [0, 0, 1, 2, 2]],
    solref=jnp.where(standard, solref.mean(axis=1), solref.min(axis=1)),
    solreffriction=jnp.zeros((size, 2)),
    solimp=model.geom_solimp[geoms].mean(axis=1),
    dim=np.full(size, cone_solver.CONTACT_ROWS),
    geom1=found.geom[:, 0],
    geom2=found.geom[:, 1],
    geom=found.geom,
    efc_address=np.full(size, -1),
  )
