"""Draws shots with `mjx.render`, the ray tracer of MJX's Warp backend.

Each of Warp's worlds holds one shot, with its own camera, so only the pictures
that are asked for are traced. Poses come from MuJoCo's C engine.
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
from vlatrace_jax.envs.rendering import warp_looks

mjx = warp_setup.mjx

_SHOTS_AT_ONCE_ON_A_GPU = 32
_SAMPLES_A_SIDE = 2  # The original has four samples in a pixel.
_DRAWN_GROUPS = [1, 2]


class Painter:
  """Has the methods of `pool.Pool`."""

  def __init__(self, stage: messages.Stage, *, most_shots: int):
    self._model = model = warp_looks.compile_stage(stage)
    self._data, self._size = mujoco.MjData(model), stage.size
    self._bodies = [model.body(name).id for name in stage.placed_bodies]
    self._switched = [
      model.geom(warp_looks.switched_geom(name)).id
      for name in stage.switched_sites
    ]
    by_body = [
      stage.mask_values.get(model.body(i).name, 0) for i in range(model.nbody)
    ]
    # The last value is for rays that hit nothing, whose geom is -1.
    self._mask_value = np.append(np.array(by_body)[model.geom_bodyid], 0)
    self._device = warp_setup.device()
    on_gpu = self._device.platform == "gpu"
    self._at_once = min(most_shots, _SHOTS_AT_ONCE_ON_A_GPU) if on_gpu else 1
    self._frames, self._seconds = 0, 0.0
    self._context = mjx.create_render_context(
      model,
      self._at_once,
      [f"cuda:{self._device.local_hardware_id}" if on_gpu else "cpu"],
      cam_res=(stage.size, stage.size),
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

  def draw(self, shots: Sequence[messages.Shot]) -> list[messages.Picture]:
    """Returns a picture for each shot."""
    devices.finish_launching()
    pictures = []
    for first in range(0, len(shots), self._at_once):
      started, block = time.perf_counter(), shots[first : first + self._at_once]
      posed = [self._pose(shot) for shot in block]
      posed += posed[:1] * (self._at_once - len(block))
      inputs = jax.tree.map(lambda *rows: np.stack(rows), *posed)
      packed, geoms = (
        np.asarray(it).reshape(-1, self._size, self._size)[:, ::-1]
        for it in self._trace(*self._shared, *inputs)
      )
      rgb = (packed[..., None] >> np.array([16, 8, 0], "u4")).astype(np.uint8)
      seconds = (time.perf_counter() - started) / len(block)
      for shot, colours, hit in zip(block, rgb, geoms, strict=False):
        mask = self._mask_value[hit].astype(np.uint8) if shot.mask else None
        pictures.append(messages.Picture(colours, mask, seconds))
    self._frames += len(pictures)
    self._seconds += sum(picture.seconds for picture in pictures)
    return pictures

  def describe(self) -> dict[str, Any]:
    """Returns the renderer, and its time for a frame so far."""
    each = self._seconds / self._frames if self._frames else None
    return {
      "backend": "warp",
      "renderer": f"mjx.render on {self._device.device_kind}",
      "version": warp_setup.warp.__version__,
      "software": self._device.platform == "cpu",
      "workers": 1,
      "seconds_per_frame": each,
    }

  def close(self) -> None:
    """Frees the meshes and the textures."""
    vars(self).pop("_context", None)

  def _pose(self, shot: messages.Shot) -> tuple[dict[str, np.ndarray], ...]:
    """Returns the fields of Warp's model and data that make one shot."""
    model, data = self._model, self._data
    model.body_pos[self._bodies] = shot.body_pos
    model.body_quat[self._bodies] = shot.body_quat
    data.qpos[:] = shot.qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_camlight(model, data)
    material, colours = model.geom_matid.copy(), model.geom_rgba.copy()
    for value, colour in shot.paint.items():
      painted = self._mask_value[:-1] == value
      painted[self._switched] = False
      material[painted], colours[painted, :3] = -1, colour
    colours[self._switched, 3] = shot.sites_shown
    # Warp reads the quaternions, and would draw every geom unturned without.
    turns = np.zeros((model.ngeom, 4))
    for turn, matrix in zip(turns, data.geom_xmat, strict=True):
      mujoco.mju_mat2Quat(turn, matrix)
    camera = np.full(model.ncam, model.camera(shot.camera).id)
    looks = {
      "geom_rgba": colours,
      **warp_looks.capped_materials(model, data, camera[0]),
      "cam_fovy": model.cam_fovy[camera],
    }
    poses = {
      "geom_xpos": data.geom_xpos,
      "_impl.geom_xquat": turns,
      "cam_xpos": data.cam_xpos[camera],
      "cam_xmat": data.cam_xmat[camera].reshape(-1, 3, 3),
      "_impl.light_xpos": data.light_xpos,
      "_impl.light_xdir": data.light_xdir,
    }
    looks, poses = jax.tree.map(lambda it: it.astype("f4"), (looks, poses))
    return looks | {"geom_matid": material}, poses


def _trace(
  model: Any, data: Any, context: Any, looks: Any, poses: Any
) -> tuple[jax.Array, jax.Array]:
  """Returns one shot's packed colours and geoms, top row first."""
  model = model.tree_replace(looks)
  data = mjx.refit_bvh(model, data.tree_replace(poses), context)
  packed, _, hits, _ = mjx.render_with_segmentation(model, data, context)
  return packed, hits[..., 0]
