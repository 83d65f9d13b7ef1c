"""A process that draws shots with MuJoCo's classic OpenGL renderer.

It first says which renderer it has, then answers each `Stage` with `None` and
each `Shot` with a `Picture`, until its parent closes the connection or dies.
"""

from multiprocessing import connection as connection_lib
import os
import signal
import sys
import time

import mujoco
import numpy as np

from vlatrace_jax.envs.rendering import messages

_MOST_GEOMS = 5000


class _Painter:
  """Draws one stage."""

  def __init__(self, stage: messages.Stage):
    self._model = model = mujoco.MjModel.from_xml_string(stage.xml)
    self._data = mujoco.MjData(model)
    self._bodies = [model.body(name).id for name in stage.placed_bodies]
    self._sites = [model.site(name).id for name in stage.switched_sites]
    by_body = [
      stage.mask_values.get(model.body(i).name, 0) for i in range(model.nbody)
    ]
    self._mask_value_of_geom = np.array(by_body, np.uint8)[model.geom_bodyid]
    self._looks = model.geom_matid.copy(), model.geom_rgba.copy()
    self._scene = mujoco.MjvScene(model, _MOST_GEOMS)
    self._options = mujoco.MjvOption()
    self._options.geomgroup[0] = 0
    self._camera = mujoco.MjvCamera()
    self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
    self._viewport = mujoco.MjrRect(0, 0, stage.size, stage.size)
    self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

  def free(self) -> None:
    self._context.free()

  def paint(self, shot: messages.Shot) -> messages.Picture:
    started = time.perf_counter()
    model, data = self._model, self._data
    model.body_pos[self._bodies] = shot.body_pos
    model.body_quat[self._bodies] = shot.body_quat
    data.qpos[:] = shot.qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_camlight(model, data)
    self._camera.fixedcamid = model.camera(shot.camera).id
    model.site_rgba[self._sites, 3] = shot.sites_shown
    model.geom_matid[:], model.geom_rgba[:] = self._looks
    for value, colour in shot.paint.items():
      model.geom_matid[self._mask_value_of_geom == value] = -1
      model.geom_rgba[self._mask_value_of_geom == value, :3] = colour
    rgb = self._draw(segment=False)
    mask = self._draw_mask() if shot.mask else None
    return messages.Picture(rgb, mask, time.perf_counter() - started)

  def _draw(self, *, segment: bool) -> np.ndarray:
    # Sites appear in pictures but belong to no instance.
    self._options.sitegroup[:] = not segment
    mujoco.mjv_updateScene(
      self._model,
      self._data,
      self._options,
      None,
      self._camera,
      mujoco.mjtCatBit.mjCAT_ALL,
      self._scene,
    )
    self._scene.flags[mujoco.mjtRndFlag.mjRND_SEGMENT] = segment
    self._scene.flags[mujoco.mjtRndFlag.mjRND_IDCOLOR] = segment
    mujoco.mjr_render(self._viewport, self._scene, self._context)
    rgb = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
    mujoco.mjr_readPixels(rgb, None, self._viewport, self._context)
    return rgb

  def _draw_mask(self) -> np.ndarray:
    colours = self._draw(segment=True) @ np.array([1, 2**8, 2**16])
    values = np.zeros(self._scene.ngeom + 1, np.uint8)
    for geom in self._scene.geoms[: self._scene.ngeom]:
      if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
        values[geom.segid + 1] = self._mask_value_of_geom[geom.objid]
    return values[np.where(colours < len(values), colours, 0)]


def _serve(parent: connection_lib.Connection) -> None:
  context = mujoco.GLContext(1, 1)
  context.make_current()
  from OpenGL import GL  # Only now does it know which library to load.

  parent.send(
    {
      "renderer": GL.glGetString(GL.GL_RENDERER).decode(),
      "version": GL.glGetString(GL.GL_VERSION).decode(),
    }
  )
  painter = None
  while True:
    request = parent.recv()
    if isinstance(request, messages.Stage):
      if painter:
        painter.free()
      painter = _Painter(request)
      parent.send(None)
    elif painter:
      parent.send(painter.paint(request))


if __name__ == "__main__":
  # Ctrl-C reaches the whole process group; the parent decides what follows.
  signal.signal(signal.SIGINT, signal.SIG_IGN)
  try:
    _serve(connection_lib.Connection(int(sys.argv[1])))
  except (EOFError, ConnectionError):
    os._exit(0)  # Skips EGL's teardown, which prints harmless errors.
