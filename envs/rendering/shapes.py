"""Materials, plain shapes and the sky, from what an `MjrContext` holds.

Only rendering workers may import this, since it loads OpenGL.
"""

# Before Python 3.12, NumPy's stubs do not call an array a buffer.
# mypy: disable-error-code="arg-type"

from collections.abc import Iterator, Sequence
import contextlib

import mujoco
import numpy as np
from OpenGL import GL

PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)
MESH = int(mujoco.mjtGeom.mjGEOM_MESH)
_CAPSULE = int(mujoco.mjtGeom.mjGEOM_CAPSULE)
_CYLINDER = int(mujoco.mjtGeom.mjGEOM_CYLINDER)
_SPHERE = int(mujoco.mjtGeom.mjGEOM_SPHERE)
_ELLIPSOID = int(mujoco.mjtGeom.mjGEOM_ELLIPSOID)
COLOUR = int(mujoco.mjtTextureRole.mjTEXROLE_RGB)
KINDS = frozenset({PLANE, BOX, MESH, _CAPSULE, _CYLINDER, _SPHERE, _ELLIPSOID})

# Display lists, counted from the context's `baseBuiltin`.
_LISTS = {_SPHERE: 0, _ELLIPSOID: 0, _CYLINDER: 3, BOX: 6}
_TOP_CAP, _BOTTOM_CAP, _TUBE = 1, 2, 4
_AXES = (
  (GL.GL_S, GL.GL_TEXTURE_GEN_S),
  (GL.GL_T, GL.GL_TEXTURE_GEN_T),
  (GL.GL_R, GL.GL_TEXTURE_GEN_R),
)


def half_size(geom: mujoco.MjvGeom) -> np.ndarray:
  """Returns half the sides of a box around a plain shape."""
  x, y, z = geom.size
  return np.array([x, y, {PLANE: 0, _CAPSULE: z + x}.get(geom.type, z)])


def radius(geom: mujoco.MjvGeom) -> float:
  """Returns the radius of a sphere around a geom or a site."""
  if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
    return geom.modelrbound
  x, _, z = geom.size
  corners = {BOX: np.linalg.norm(geom.size), _CYLINDER: np.hypot(x, z)}
  return float(corners.get(geom.type, half_size(geom).max()))


class Shapes:
  """Draws in the present transform."""

  def __init__(self, model: mujoco.MjModel, context: mujoco.MjrContext):
    self._context = context
    self._finish: tuple[float, ...] = ()
    self._textures = model.mat_texid[:, COLOUR]
    self._repeats, self._uniform = model.mat_texrepeat, model.mat_texuniform
    self._flat = model.tex_type == mujoco.mjtTexture.mjTEXTURE_2D
    (self._skies,) = np.nonzero(
      model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX
    )

  def forget_finish(self) -> None:
    """Notes that other code has changed OpenGL's material."""
    self._finish = ()

  def draw(self, geom: mujoco.MjvGeom) -> None:
    """Draws a plain shape, and leaves the transform scaled."""
    base, (x, y, z) = self._context.baseBuiltin, geom.size
    if geom.type == PLANE:
      self.draw_plane(geom)
      return
    GL.glScalef(x, y, z)
    if geom.type != _CAPSULE:
      GL.glCallList(base + _LISTS[geom.type])
      return
    GL.glCallList(base + _TUBE)
    GL.glScalef(1, 1, x / z)
    GL.glTranslatef(0, 0, (z - x) / x)
    GL.glCallList(base + _TOP_CAP)
    GL.glTranslatef(0, 0, 2 * (x - z) / x)
    GL.glCallList(base + _BOTTOM_CAP)

  def draw_plane(self, geom: mujoco.MjvGeom) -> None:
    """Draws a plane, or a rectangle as large as a box's top."""
    if geom.dataid < 0:
      GL.glScalef(geom.size[0], geom.size[1], 1)
    GL.glCallList(self._context.basePlane + geom.dataid + 1)

  def draw_sky(self, eye: np.ndarray, distance: float) -> None:
    """Draws the first skybox, if there is one."""
    if not self._skies.size:
      return
    GL.glPushAttrib(GL.GL_ENABLE_BIT | GL.GL_POLYGON_BIT)
    GL.glDisable(GL.GL_LIGHTING)
    GL.glCullFace(GL.GL_FRONT)
    GL.glColor4f(1, 1, 1, 1)
    self._bind(GL.GL_TEXTURE_CUBE_MAP, self._skies[0])
    _generate([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0]])
    GL.glPushMatrix()
    GL.glTranslatef(*eye)
    GL.glScalef(distance, distance, distance)
    GL.glCallList(self._context.baseBuiltin + _LISTS[_CYLINDER])
    GL.glPopMatrix()
    GL.glPopAttrib()

  @contextlib.contextmanager
  def material(self, geom: mujoco.MjvGeom, rgba: np.ndarray) -> Iterator[None]:
    """Gives what is drawn a geom's finish and texture, in this colour."""
    GL.glColor4f(*rgba.tolist())
    finish = (
      *(geom.emission * rgba[:3]).tolist(),
      geom.specular,
      geom.shininess,
    )
    if finish != self._finish:
      self._finish = *glow, specular, shininess = finish
      both = GL.GL_FRONT_AND_BACK
      GL.glMaterialfv(both, GL.GL_EMISSION, [*glow, 1])
      GL.glMaterialfv(both, GL.GL_SPECULAR, [specular] * 3 + [1])
      GL.glMaterialf(both, GL.GL_SHININESS, 128 * shininess)
    if geom.matid < 0 or self._textures[geom.matid] < 0:
      yield
      return
    self._map_texture(geom)
    yield
    for switch in (GL.GL_TEXTURE_2D, GL.GL_TEXTURE_CUBE_MAP):
      GL.glDisable(switch)
    for _, switch in _AXES:
      GL.glDisable(switch)
    _scale_texture(1, 1)

  def _map_texture(self, geom: mujoco.MjvGeom) -> None:
    texture, repeat = self._textures[geom.matid], self._repeats[geom.matid]
    size = geom.size if self._uniform[geom.matid] else np.ones(3, np.float32)
    if not self._flat[texture]:
      self._bind(GL.GL_TEXTURE_CUBE_MAP, texture)
      _generate(np.eye(3, 4) * size[:, None])
      return
    self._bind(GL.GL_TEXTURE_2D, texture)
    if geom.texcoord or geom.type != MESH:
      _scale_texture(*np.where(repeat > 0, repeat, 1) * size[:2])
    else:
      across, up = repeat / geom.size[:2] * size[:2] / 2
      _generate([[across, 0, 0, -0.5], [0, -up, 0, -0.5]])

  def _bind(self, target: int, texture: int) -> None:
    GL.glEnable(target)
    GL.glBindTexture(target, int(self._context.texture[texture]))


def _generate(planes: Sequence[Sequence[float]] | np.ndarray) -> None:
  """Takes texture coordinates from positions."""
  for (axis, switch), plane in zip(_AXES, planes, strict=False):
    GL.glEnable(switch)
    GL.glTexGenfv(axis, GL.GL_OBJECT_PLANE, np.array(plane, np.float32))


def _scale_texture(across: float, up: float) -> None:
  GL.glMatrixMode(GL.GL_TEXTURE)
  GL.glLoadIdentity()
  GL.glScalef(across, up, 1)
  GL.glMatrixMode(GL.GL_MODELVIEW)
