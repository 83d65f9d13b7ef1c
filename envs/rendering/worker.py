"""A process that draws images as MuJoCo's classic OpenGL renderer does.

It first says which renderer it has. Given a `VisualScene` and whether to cull,
it answers whether it does. Then it answers each `Request` with a `Rendered`,
until its parent closes the connection or dies.
"""

from collections.abc import Hashable
from multiprocessing import connection as connection_lib
import os
import signal
import sys
import time

import mujoco
import numpy as np
from OpenGL import GL

from vlatrace_jax.envs.rendering import culling
from vlatrace_jax.envs.rendering import looks
from vlatrace_jax.envs.rendering import messages

_MOST_GEOMS = 5000
# The share of pixels in which culling may differ from MuJoCo on a test image.
_MOST_DIFFERENT = 1e-3


class _Renderer:
  """Draws one scene."""

  def __init__(self, scene: messages.VisualScene):
    self._model = model = mujoco.MjModel.from_xml_string(scene.xml)
    self._data = mujoco.MjData(model)
    self._bodies = [model.body(name).id for name in scene.placed_bodies]
    self._sites = [model.site(name).id for name in scene.switched_sites]
    by_body = [
      scene.mask_values.get(model.body(i).name, 0) for i in range(model.nbody)
    ]
    self._mask_value_of_geom = np.array(by_body, np.uint8)[model.geom_bodyid]
    self._own_materials = model.geom_matid.copy(), model.geom_rgba.copy()
    self._looks = looks.Looks(model, scene)
    self._scene = mujoco.MjvScene(model, _MOST_GEOMS)
    self._options = mujoco.MjvOption()
    self._options.geomgroup[0] = 0
    self._camera = mujoco.MjvCamera()
    self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
    self._viewport = mujoco.MjrRect(0, 0, scene.size, scene.size)
    if not model.light_castshadow.any():
      model.vis.quality.shadowsize = 0
    self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
    self._culler: culling.Renderer | None = None

  def start_culling(self) -> bool:
    """Switches to the quicker renderer, if it draws this scene as MuJoCo does.

    It relies on MuJoCo's display lists and on how the driver samples pixels,
    either of which a new release could change.

    Returns:
      Whether it switched.
    """
    model, context = self._model, self._context
    if not model.ncam or not culling.can_draw(model, context):
      return False
    shown = np.flatnonzero(model.geom_group)
    culler = culling.Renderer(model, context, self._viewport.width, shown)
    self._camera.fixedcamid = 0
    self._move()
    self._update_scene(sites=True)
    different = (self._render() != culler.image(self._scene, None)).any(-1)
    if different.mean() > _MOST_DIFFERENT:
      return False
    culler.drop_mujocos_meshes()
    self._culler = culler
    return True

  def draw(self, request: messages.Request) -> messages.Rendered:
    started = time.perf_counter()
    model = self._model
    model.body_pos[self._bodies] = request.body_pos
    model.body_quat[self._bodies] = request.body_quat
    self._data.qpos[:] = request.qpos
    self._looks.apply(request.look)
    self._move()
    self._camera.fixedcamid = camera = model.camera(request.camera).id
    model.site_rgba[self._sites, 3] = request.sites_shown
    model.geom_matid[:], model.geom_rgba[:] = self._own_materials
    for value, colour in request.colours.items():
      model.geom_matid[self._mask_value_of_geom == value] = -1
      model.geom_rgba[self._mask_value_of_geom == value, :3] = colour
    moves = model.body_weldid[model.cam_bodyid[camera]] != 0
    series = None if moves else (camera, request.series)
    rgb = self._draw(series)
    mask = self._draw_mask(series) if request.mask else None
    return messages.Rendered(rgb, mask, time.perf_counter() - started)

  def _move(self) -> None:
    mujoco.mj_kinematics(self._model, self._data)
    mujoco.mj_comPos(self._model, self._data)
    mujoco.mj_camlight(self._model, self._data)

  def _update_scene(self, *, sites: bool) -> None:
    self._options.sitegroup[:] = sites
    mujoco.mjv_updateScene(
      self._model,
      self._data,
      self._options,
      None,
      self._camera,
      mujoco.mjtCatBit.mjCAT_ALL,
      self._scene,
    )

  def _render(self, *, segment: bool = False) -> np.ndarray:
    self._scene.flags[mujoco.mjtRndFlag.mjRND_SEGMENT] = segment
    self._scene.flags[mujoco.mjtRndFlag.mjRND_IDCOLOR] = segment
    mujoco.mjr_render(self._viewport, self._scene, self._context)
    rgb = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
    mujoco.mjr_readPixels(rgb, None, self._viewport, self._context)
    return rgb

  def _draw(self, series: Hashable) -> np.ndarray:
    self._update_scene(sites=True)
    if self._culler:
      return self._culler.image(self._scene, series)
    return self._render()

  def _draw_mask(self, series: Hashable) -> np.ndarray:
    # Sites appear in images but belong to no instance.
    self._update_scene(sites=False)
    if self._culler:
      return self._culler.mask(self._scene, series, self._mask_value_of_geom)
    colours = self._render(segment=True) @ np.array([1, 2**8, 2**16])
    values = np.zeros(self._scene.ngeom + 1, np.uint8)
    for geom in self._scene.geoms[: self._scene.ngeom]:
      if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
        values[geom.segid + 1] = self._mask_value_of_geom[geom.objid]
    return values[np.where(colours < len(values), colours, 0)]


def _serve(parent: connection_lib.Connection) -> None:
  context = mujoco.GLContext(1, 1)
  context.make_current()
  parent.send(
    {
      "renderer": GL.glGetString(GL.GL_RENDERER).decode(),
      "version": GL.glGetString(GL.GL_VERSION).decode(),
    }
  )
  # There is one scene, so its decoded files would only take up memory.
  mujoco.mj_setCacheCapacity(mujoco.mj_getCache(), 0)
  scene, cull = parent.recv()
  renderer = _Renderer(scene)
  parent.send(cull and renderer.start_culling())
  while True:
    parent.send(renderer.draw(parent.recv()))


if __name__ == "__main__":
  # Ctrl-C reaches the whole process group; the parent decides what follows.
  signal.signal(signal.SIGINT, signal.SIG_IGN)
  try:
    _serve(connection_lib.Connection(int(sys.argv[1])))
  except (EOFError, ConnectionError):
    os._exit(0)  # Skips EGL's teardown, which prints harmless errors.
