"""What the tabletop's cameras see, drawn by the ray caster."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax.envs.rendering import raycast
from vlatrace_jax.envs.tabletop import mjx_engine
from vlatrace_jax.envs.tabletop import scene

IMAGE_SIZE = 64

_PALETTE = np.array(list(scene.COLORS.values()), np.float32)


def draw(
  configuration: scene.Configuration,
  cameras: Sequence[str],
  size: int = IMAGE_SIZE,
) -> tuple[jax.Array, jax.Array]:
  """Draws one configuration. `jit` and `vmap` it.

  Args:
    configuration: The scene.
    cameras: Some of `scene.CAMERAS`.
    size: The side of an image, in pixels.

  Returns:
    Upright RGB bytes, `[cameras, size, size, 3]`, and each pixel's index into
    `scene.INSTANCES`, `[cameras, size, size]`.
  """
  model, data = scene.model(), mjx_engine.posed(configuration)
  painted = np.array([model.body(name).geomadr[0] for name in scene.OBJECTS])
  colors = jnp.asarray(model.geom_rgba[:, :3])
  geoms = raycast.Geoms(
    kinds=model.geom_type,
    sizes=model.geom_size,
    positions=data.geom_xpos,
    rotations=data.geom_xmat,
    colors=colors.at[painted].set(jnp.asarray(_PALETTE)[configuration.colors]),
  )
  ids = np.array([model.camera(name).id for name in cameras])
  lenses = raycast.Camera(
    data.cam_xpos[ids],
    data.cam_xmat[ids],
    jnp.asarray(model.cam_fovy[ids], jnp.float32),
  )
  images, seen = jax.vmap(
    lambda lens: raycast.render(geoms, lens, model.light_dir[0], size)
  )(lenses)
  # The sky's index, -1, finds the background at the end.
  instances = np.append(scene.instance_of_geom(), 0).astype(np.uint8)
  return images, jnp.asarray(instances)[seen]
