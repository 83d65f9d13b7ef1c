"""The offscreen buffer of an `MjrContext`, and OpenGL's transforms.

Only rendering workers may import this, since it loads OpenGL.
"""

# Before Python 3.12, NumPy's stubs do not call an array a buffer.
# mypy: disable-error-code="arg-type"

import mujoco
import numpy as np
from OpenGL import GL

from vlatrace_jax.envs.rendering import views

PIXEL_CENTRE = (0,)


def samples(context: mujoco.MjrContext) -> tuple[int, ...]:
  """Returns where pixels are sampled, or nothing if a `View` cannot say it."""
  count = context.offSamples
  if not count:
    return PIXEL_CENTRE
  positions = np.zeros((count, 2), np.float32)
  for index, position in enumerate(positions):
    GL.glGetMultisamplefv(GL.GL_SAMPLE_POSITION, index, position)
  rows = dict((positions * count - 0.5).tolist())
  if count & count - 1 or not {*rows} == {*rows.values()} == {*range(count)}:
    return ()
  return tuple(int(rows[column]) for column in range(count))


def clear(
  scene: mujoco.MjvScene, context: mujoco.MjrContext, size: int
) -> None:
  """Has MuJoCo clear the buffer, and set the camera and the lights."""
  count, flags = scene.ngeom, scene.flags.copy()
  scene.ngeom, scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = 0, False
  mujoco.mjr_render(mujoco.MjrRect(0, 0, size, size), scene, context)
  scene.ngeom, scene.flags[:] = count, flags


def confine(view: views.View) -> None:
  """Saves drawing outside a rectangle around the wanted pixels."""
  left, bottom, right, top = view.window()
  GL.glEnable(GL.GL_SCISSOR_TEST)
  # llvmpipe's scissors cut between the samples of a pixel, so leave a margin.
  GL.glScissor(left - 2, bottom - 2, right - left + 4, top - bottom + 4)


def read(context: mujoco.MjrContext, size: int) -> np.ndarray:
  """Returns RGBA bytes. Alpha is full only where every sample is covered."""
  whole = (0, 0, size, size)
  if context.offSamples:
    GL.glBindFramebuffer(GL.GL_DRAW_FRAMEBUFFER, context.offFBO_r)
    GL.glBlitFramebuffer(*whole, *whole, GL.GL_COLOR_BUFFER_BIT, GL.GL_NEAREST)
    GL.glBindFramebuffer(GL.GL_READ_FRAMEBUFFER, context.offFBO_r)
  pixels = np.empty((size, size, 4), np.uint8)
  GL.glReadPixels(*whole, GL.GL_RGBA, GL.GL_UNSIGNED_BYTE, pixels)
  GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, context.offFBO)
  return pixels


def matrix(size: int) -> np.ndarray:
  """Returns the present transform, as a `View` has it."""
  projection, modelview = (
    np.array(GL.glGetFloatv(name), float).T
    for name in (GL.GL_PROJECTION_MATRIX, GL.GL_MODELVIEW_MATRIX)
  )
  half = size / 2
  to_pixels = np.array([[half, 0, 0, half], [0, half, 0, half], [0, 0, 0, 1]])
  return to_pixels @ projection @ modelview


def push(pose: np.ndarray) -> None:
  """Enters a geom's frame, in two steps that round as MuJoCo's do."""
  GL.glPushMatrix()
  GL.glTranslatef(*pose[:3, 3].tolist())
  turn = pose.T.copy()
  turn[3, :3] = 0
  GL.glMultMatrixf(turn)


def place_lights(scene: mujoco.MjvScene) -> None:
  """Moves the lights by the present transform."""
  for index, light in enumerate(scene.lights[: scene.nlight]):
    name = GL.GL_LIGHT0 + index
    if light.type == mujoco.mjtLightType.mjLIGHT_DIRECTIONAL:
      GL.glLightfv(name, GL.GL_POSITION, [*-light.dir, 0])
    else:
      GL.glLightfv(name, GL.GL_SPOT_DIRECTION, light.dir)
      GL.glLightfv(name, GL.GL_POSITION, [*light.pos, 1])
