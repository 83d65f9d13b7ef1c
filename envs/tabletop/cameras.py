"""What the tabletop's cameras see, drawn by the ray caster."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from vlatrace_jax.envs.physics import kinematics
from vlatrace_jax.envs.rendering import raycast
from vlatrace_jax.envs.tabletop import perturbing
from vlatrace_jax.envs.tabletop import scene

IMAGE_SIZE = 64

_PALETTE = np.array(list(scene.COLORS.values()), np.float32)


def draw(
  configuration: scene.Configuration,
  cameras: Sequence[str],
  size: int = IMAGE_SIZE,
  look: perturbing.Look | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Draws one configuration. `jit` and `vmap` it.

  Args:
    configuration: The scene.
    cameras: Some of `scene.CAMERAS`.
    size: The side of an image, in pixels.
    look: What perturbs the images, if anything does.

  Returns:
    Upright RGB bytes, `[cameras, size, size, 3]`, and each pixel's index into
    `scene.INSTANCES`, `[cameras, size, size]`.
  """
  model = scene.model()
  (positions, rotations), (eyes, views) = _poses(configuration)
  painted = np.array([model.body(name).geomadr[0] for name in scene.OBJECTS])
  colors = jnp.asarray(model.geom_rgba[:, :3])
  geoms = raycast.Geoms(
    kinds=model.geom_type,
    sizes=model.geom_size,
    positions=positions,
    rotations=rotations,
    colors=colors.at[painted].set(jnp.asarray(_PALETTE)[configuration.colors]),
  )
  ids = np.array([model.camera(name).id for name in cameras])
  lenses = raycast.Camera(
    eyes[ids],
    views[ids],
    jnp.asarray(model.cam_fovy[ids], jnp.float32),
  )
  light, gain = model.light_dir[0], None
  if look is not None:
    geoms = _with_look(geoms, look)
    is_main = np.array(cameras) == "main"
    lenses = lenses._replace(
      position=lenses.position.at[is_main].set(look.camera_position),
      rotation=lenses.rotation.at[is_main].set(look.camera_frame),
    )
    light, gain = look.light_direction, look.light_gain
  images, seen = jax.vmap(
    lambda lens: raycast.render(geoms, lens, light, size, gain)
  )(lenses)
  # Distractors are background, and so is the sky, whose index is -1.
  instances = np.zeros(len(geoms.kinds) + 1, np.uint8)
  instances[: model.ngeom] = scene.instance_of_geom()
  return images, jnp.asarray(instances)[seen]


def _poses(configuration: scene.Configuration) -> tuple[Any, Any]:
  """Returns the positions and rotations of the geoms, and of the cameras."""
  model = scene.model()
  with jax.default_matmul_precision("highest"):
    posed = kinematics.frames(model, jnp.float32(configuration.qpos))
    places = np.array([model.body(name).id for name in scene.PLACES])
    bodies = posed.bodies.at[places, :2, 3].set(configuration.places)
    posed = posed._replace(bodies=bodies)
    return (
      posed.place(model.geom_bodyid, model.geom_pos, model.geom_quat),
      posed.place(model.cam_bodyid, model.cam_pos, model.cam_quat),
    )


def _with_look(geoms: raycast.Geoms, look: perturbing.Look) -> raycast.Geoms:
  """Colours the table, and adds the distractors."""
  count, table = len(look.distractor_positions), scene.model().geom("table").id
  upright = np.tile(np.eye(3, dtype=np.float32), (count, 1, 1))
  colors = geoms.colors.at[table].set(look.table_colour)
  return raycast.Geoms(
    kinds=np.append(geoms.kinds, [int(mujoco.mjtGeom.mjGEOM_CYLINDER)] * count),
    sizes=np.vstack([geoms.sizes, *[perturbing.DISTRACTOR_SIZE] * count]),
    positions=jnp.concat([geoms.positions, look.distractor_positions]),
    rotations=jnp.concat([geoms.rotations, upright]),
    colors=jnp.concat([colors, look.distractor_colours]),
  )
