"""Draws images with `mjx.render`, the ray tracer of MJX's Warp backend.

Each row of Warp's batch holds one request, with its own camera, so only the
images that are asked for are traced. Poses come from MuJoCo's C engine.
"""

from collections.abc import Sequence
import time
from typing import Any

import jax
import mujoco
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax.envs import warp_setup
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import warp_materials

mjx = warp_setup.mjx

_IMAGES_AT_ONCE_ON_A_GPU = 32
_SAMPLES_A_SIDE = 2  # The original has four samples in a pixel.
_DRAWN_GROUPS = [1, 2]


class Renderer:
  """Has the methods of `pool.Pool`."""

  def __init__(self, scene: messages.VisualScene, *, most_requests: int):
    self._model = model = warp_materials.compile_scene(scene)
    self._data, self._size = mujoco.MjData(model), scene.size
    self._bodies = [model.body(name).id for name in scene.placed_bodies]
    self._switched = [
      model.geom(warp_materials.switched_geom(name)).id
      for name in scene.switched_sites
    ]
    by_body = [
      scene.mask_values.get(model.body(i).name, 0) for i in range(model.nbody)
    ]
    # The last value is for rays that hit nothing, whose geom is -1.
    self._mask_value = np.append(np.array(by_body)[model.geom_bodyid], 0)
    self._device = warp_setup.device()
    on_gpu = self._device.platform == "gpu"
    self._at_once = (
      min(most_requests, _IMAGES_AT_ONCE_ON_A_GPU) if on_gpu else 1
    )
    self._frames, self._seconds = 0, 0.0
    self._context = mjx.create_render_context(
      model,
      self._at_once,
      [f"cuda:{self._device.local_hardware_id}" if on_gpu else "cpu"],
      cam_res=(scene.size, scene.size),
      cam_active=[0],
      render_rgb=True,
      render_depth=False,
      render_seg=True,
      render_skybox=True,
      enabled_geom_groups=_DRAWN_GROUPS,
      use_precomputed_rays=False,
      samples_per_pixel=_SAMPLES_A_SIDE,
    )
    self._shared = (
      mjx.put_model(model, self._device, impl="warp"),
      mjx.make_data(model, self._device, impl="warp", naconmax=1, njmax=1),
      self._context.pytree(),
    )
    self._trace = jax.jit(jax.vmap(_trace, (None, None, None, 0, 0)))

  def draw(
    self, requests: Sequence[messages.Request]
  ) -> list[messages.Rendered]:
    """Returns an image for each request."""
    devices.finish_launching()
    images = []
    for first in range(0, len(requests), self._at_once):
      started, block = (
        time.perf_counter(),
        requests[first : first + self._at_once],
      )
      posed = [self._pose(request) for request in block]
      posed += posed[:1] * (self._at_once - len(block))
      inputs = jax.tree.map(lambda *rows: np.stack(rows), *posed)
      packed, geoms = (
        np.asarray(pixels).reshape(-1, self._size, self._size)[:, ::-1]
        for pixels in self._trace(*self._shared, *inputs)
      )
      rgb = (packed[..., None] >> np.array([16, 8, 0], "u4")).astype(np.uint8)
      seconds = (time.perf_counter() - started) / len(block)
      for request, colours, hit in zip(block, rgb, geoms, strict=False):
        mask = self._mask_value[hit].astype(np.uint8) if request.mask else None
        images.append(messages.Rendered(colours, mask, seconds))
    self._frames += len(images)
    self._seconds += sum(image.seconds for image in images)
    return images

  def describe(self) -> dict[str, Any]:
    """Returns the renderer, and its time for a frame so far."""
    seconds_per_frame = self._seconds / self._frames if self._frames else None
    return {
      "backend": "warp",
      "renderer": f"mjx.render on {self._device.device_kind}",
      "version": warp_setup.warp.__version__,
      "software": self._device.platform == "cpu",
      "workers": 1,
      "seconds_per_frame": seconds_per_frame,
    }

  def close(self) -> None:
    """Frees the meshes and the textures."""
    vars(self).pop("_context", None)

  def _pose(
    self, request: messages.Request
  ) -> tuple[dict[str, np.ndarray], ...]:
    """Returns the fields of Warp's model and data for one request."""
    assert request.look is messages.USUAL_LOOK, "A suite must refuse this."
    model, data = self._model, self._data
    model.body_pos[self._bodies] = request.body_pos
    model.body_quat[self._bodies] = request.body_quat
    data.qpos[:] = request.qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_camlight(model, data)
    material, colours = model.geom_matid.copy(), model.geom_rgba.copy()
    for value, colour in request.colours.items():
      painted = self._mask_value[:-1] == value
      painted[self._switched] = False
      material[painted], colours[painted, :3] = -1, colour
    colours[self._switched, 3] = request.sites_shown
    # Warp reads the quaternions, and would draw every geom unturned without.
    quaternions = np.zeros((model.ngeom, 4))
    for quaternion, matrix in zip(quaternions, data.geom_xmat, strict=True):
      mujoco.mju_mat2Quat(quaternion, matrix)
    camera = np.full(model.ncam, model.camera(request.camera).id)
    model_fields = {
      "geom_rgba": colours,
      **warp_materials.capped_materials(model, data, camera[0]),
      "cam_fovy": model.cam_fovy[camera],
    }
    data_fields = {
      "geom_xpos": data.geom_xpos,
      "_impl.geom_xquat": quaternions,
      "cam_xpos": data.cam_xpos[camera],
      "cam_xmat": data.cam_xmat[camera].reshape(-1, 3, 3),
      "_impl.light_xpos": data.light_xpos,
      "_impl.light_xdir": data.light_xdir,
    }
    model_fields, data_fields = jax.tree.map(
      lambda field: field.astype("f4"), (model_fields, data_fields)
    )
    return model_fields | {"geom_matid": material}, data_fields


def _trace(
  model: Any, data: Any, context: Any, model_fields: Any, data_fields: Any
) -> tuple[jax.Array, jax.Array]:
  """Returns one request's packed colours and geoms, top row first."""
  model = model.tree_replace(model_fields)
  data = mjx.refit_bvh(model, data.tree_replace(data_fields), context)
  packed, _, hits, _ = mjx.render_with_segmentation(model, data, context)
  return packed, hits[..., 0]
