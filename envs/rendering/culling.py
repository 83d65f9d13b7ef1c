"""Draws what `mjr_render` draws, sending only the triangles that may show.

MuJoCo still sets up the buffers, camera, lights, textures and plain shapes. The
passes and their order are those of its classic renderer, so the images are
the same. Only rendering workers may import this, since it loads OpenGL.
"""

# Before Python 3.12, NumPy's stubs do not call an array a buffer.
# mypy: disable-error-code="arg-type"

from collections.abc import Callable, Hashable, Iterable, Sequence
import ctypes

import mujoco
import numpy as np
from OpenGL import GL

from vlatrace_jax.envs.rendering import buffer
from vlatrace_jax.envs.rendering import coverage
from vlatrace_jax.envs.rendering import incremental
from vlatrace_jax.envs.rendering import meshes
from vlatrace_jax.envs.rendering import shapes
from vlatrace_jax.envs.rendering import views

_LIGHTS = {
  int(mujoco.mjtLightType.mjLIGHT_SPOT),
  int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL),
}
_OPAQUE_FROM = 0.995
_SKY_DISTANCE = np.float32(0.7)  # Of the far plane's.
# The pose of a body at rest trembles by less, which no image shows.
_JITTER = 1e-12
# Below this many triangles, drawing them all is quicker than choosing.
_WORTH_CULLING = 300


# The geoms that may show, with the triangles to draw of those that are meshes.
_Chosen = dict[int, np.ndarray | None]


def can_draw(model: mujoco.MjModel, context: mujoco.MjrContext) -> bool:
  """Returns whether a model needs only the passes that are here."""
  planes = model.geom_size[model.geom_type == shapes.PLANE, :2]
  return bool(
    {*model.geom_type, *model.site_type} <= shapes.KINDS
    and planes.all()  # An endless plane brings haze.
    and not _wraps_a_cube_texture(model)
    and {*model.light_type} <= _LIGHTS
    and not model.light_castshadow.any()
    and not model.cam_projection.any()
    and not model.nskin + model.nflex + model.ntendon
    and buffer.samples(context)
  )


def _wraps_a_cube_texture(model: mujoco.MjModel) -> bool:
  """Returns whether a mesh has coordinates that its texture cannot take."""
  drawn = (model.geom_type == shapes.MESH) & (model.geom_group > 0)
  drawn &= model.geom_matid >= 0
  mapped = model.mesh_texcoordadr[model.geom_dataid[drawn]] >= 0
  textures = model.mat_texid[model.geom_matid[drawn][mapped], shapes.COLOUR]
  kinds = model.tex_type[textures[textures >= 0]]
  return bool((kinds != mujoco.mjtTexture.mjTEXTURE_2D).any())


class Renderer:
  """Draws scenes of one model into the offscreen buffer."""

  def __init__(
    self,
    model: mujoco.MjModel,
    context: mujoco.MjrContext,
    size: int,
    geoms: Iterable[int],
  ):
    """Uploads the meshes of the `geoms` that may be drawn."""
    self._context, self._size = context, size
    self._samples = buffer.samples(context)
    self._shapes = shapes.Shapes(model, context)
    self._boxes = model.geom_aabb.copy()
    self._images = incremental.ImageCache()
    self._meshes = {}
    used = {
      model.geom_dataid[i] for i in geoms if model.geom_type[i] == shapes.MESH
    }
    for index in used:
      mesh = meshes.read(model, index)
      name = GL.glGenBuffers(1)
      GL.glBindBuffer(GL.GL_ARRAY_BUFFER, name)
      GL.glBufferData(GL.GL_ARRAY_BUFFER, mesh.vertices, GL.GL_STATIC_DRAW)
      self._meshes[index] = name, mesh.triangles, mesh.surface
    GL.glBindBuffer(GL.GL_ARRAY_BUFFER, 0)

  def drop_mujocos_meshes(self) -> None:
    """Frees memory, after which `mjr_render` draws no mesh in this context."""
    if self._context.rangeMesh:
      GL.glDeleteLists(self._context.baseMesh, self._context.rangeMesh)

  def image(self, scene: mujoco.MjvScene, series: Hashable) -> np.ndarray:
    """Returns RGB bytes, bottom row first.

    Args:
      scene: What to draw.
      series: Unless this is None, the image is kept, and the series' next is
        drawn only where it may differ.
    """
    view = self._begin(scene, self._samples)
    transparent = self._transparent()
    opaque = [i for i in range(scene.ngeom) if i not in transparent]
    mirror = next((i for i in opaque if _reflects(self._geoms[i])), None)

    def draw(view: views.View) -> np.ndarray:
      return self._draw_image(scene, view, opaque, transparent, mirror)

    key = None if series is None else ("image", series)
    pixels = self._redraw(key, scene, view, draw, mirror)
    return np.stack([pixels[..., channel] for channel in range(3)], axis=-1)

  def mask(
    self, scene: mujoco.MjvScene, series: Hashable, values: np.ndarray
  ) -> np.ndarray:
    """Returns the byte in `values` of the geom at each pixel. See `image`."""
    view = self._begin(scene, buffer.PIXEL_CENTRE)

    def draw(view: views.View) -> np.ndarray:
      GL.glDisable(GL.GL_LIGHTING)
      GL.glDisable(GL.GL_MULTISAMPLE)
      for index, triangles in self._choose(view, range(scene.ngeom)).items():
        GL.glColor3ub(values[self._geoms[index].objid], 0, 0)
        self._draw(index, triangles)
      return buffer.read(self._context, self._size)

    key = None if series is None else ("mask", series)
    return self._redraw(key, scene, view, draw)[..., 0].copy()

  def _redraw(
    self,
    key: Hashable,
    scene: mujoco.MjvScene,
    view: views.View,
    draw: Callable[[views.View], np.ndarray],
    mirror: int | None = None,
  ) -> np.ndarray:
    """Draws the pixels that may differ from the last image with this key."""
    if key is None:
      return draw(view)
    lights = [
      (*light.pos, *light.dir, *light.ambient, *light.diffuse, *light.specular)
      for light in scene.lights[: scene.nlight]
    ]
    names = [(geom.objtype, geom.objid) for geom in self._geoms]
    setting = (view.matrix.tobytes(), mirror, *lights, *names)
    looks = [(*geom.rgba.tolist(), geom.matid) for geom in self._geoms]
    states = np.hstack(
      [self._poses.reshape(-1, 16), np.reshape(looks, (-1, 5))]
    )
    outlines = views.outlines(self._corners, view)
    state = incremental.SceneState(setting, states, outlines, mirror)
    return self._images.redraw(key, state, view, draw)

  def _draw_image(
    self,
    scene: mujoco.MjvScene,
    view: views.View,
    opaque: Sequence[int],
    transparent: Sequence[int],
    mirror: int | None,
  ) -> np.ndarray:
    chosen = self._choose(view, solid=opaque)
    others = [i for i in opaque if i != mirror]
    for light in range(scene.nlight):
      GL.glEnable(GL.GL_LIGHT0 + light)
    buffer.confine(view)
    if mirror is not None and mirror in chosen:
      self._draw_reflection(scene, view, mirror, others, transparent)
      GL.glEnable(GL.GL_BLEND)
      GL.glBlendFunc(GL.GL_ONE, GL.GL_ONE)
      self._draw_lit(chosen, [mirror])
      GL.glDisable(GL.GL_BLEND)
    self._draw_lit(chosen, others)
    pixels = buffer.read(self._context, self._size)
    if gaps := ((pixels[..., 3] < 255) & view.wanted).any():
      distance = _SKY_DISTANCE * scene.camera[0].frustum_far
      self._shapes.draw_sky(self._eye, distance)
    self._draw_blended(chosen, transparent)
    return (
      buffer.read(self._context, self._size)
      if gaps or chosen.keys() & transparent
      else pixels
    )

  def _begin(
    self, scene: mujoco.MjvScene, samples: tuple[int, ...]
  ) -> views.View:
    """Clears the buffer, and sets the camera and the lights."""
    buffer.clear(scene, self._context, self._size)
    count = scene.ngeom
    self._shapes.forget_finish()

    self._geoms = scene.geoms[:count]
    self._eye = (scene.camera[0].pos + scene.camera[1].pos) / 2
    self._poses = np.tile(np.eye(4, dtype=np.float32), (count, 1, 1))
    boxes = np.zeros((count, 6))
    for geom, pose, box in zip(self._geoms, self._poses, boxes, strict=True):
      pose[:3, :3], pose[:3, 3] = geom.mat, geom.pos
      if geom.type == shapes.MESH:
        box[:] = self._boxes[geom.objid]
      else:
        box[3:] = shapes.half_size(geom)
    self._poses[np.abs(self._poses) < _JITTER] = 0
    self._corners = views.box_corners(self._poses, boxes)
    everything = np.ones((self._size, self._size), bool)
    near = scene.camera[0].frustum_near
    return views.View(buffer.matrix(self._size), near, everything, samples)

  def _choose(self, view: views.View, solid: Sequence[int]) -> _Chosen:
    """Finds what may show, if the `solid` geoms hide what is behind them."""
    boxes = [i for i in solid if self._geoms[i].type == shapes.BOX]
    sizes = np.array([self._geoms[i].size for i in boxes]).reshape(-1, 3)
    view = views.with_occluder(view, self._poses[boxes], sizes)
    chosen: _Chosen = {}
    parts = {}
    for index, outline in enumerate(views.outlines(self._corners, view)):
      if not view.wanted[outline].any():
        continue
      geom, chosen[index] = self._geoms[index], None
      if geom.type == shapes.MESH:
        _, triangles, surface = self._meshes[geom.dataid // 2]
        chosen[index] = triangles
        if len(triangles) >= _WORTH_CULLING:
          parts[index] = coverage.PosedSurface(
            surface, self._poses[index], index in solid
          )
    kept = coverage.visible(list(parts.values()), view)
    for index, rows in zip(parts, kept, strict=True):
      if (whole := chosen[index]) is not None and rows.size:
        chosen[index] = whole.take(rows, axis=0)
      else:
        del chosen[index]
    return chosen

  def _is_behind(self, pose: np.ndarray) -> bool:
    return (self._eye - pose[:3, 3]) @ pose[:3, 2] < 0

  def _transparent(self) -> list[int]:
    """Returns the geoms that are blended, nearest first."""
    distances = {}
    for index, geom in enumerate(self._geoms):
      if geom.type == shapes.PLANE:
        if geom.rgba[3] < _OPAQUE_FROM or self._is_behind(self._poses[index]):
          distances[index] = np.inf
      elif geom.rgba[3] < _OPAQUE_FROM:
        distance = np.linalg.norm(geom.pos - self._eye)
        distances[index] = distance - shapes.radius(geom)
    return sorted(distances, key=distances.__getitem__)

  def _draw_reflection(
    self,
    scene: mujoco.MjvScene,
    view: views.View,
    mirror: int,
    opaque: Sequence[int],
    transparent: Sequence[int],
  ) -> None:
    geom, pose = self._geoms[mirror], self._poses[mirror].copy()
    normal = pose[:3, 2]
    if geom.type == shapes.BOX:  # Only its top reflects.
      pose[:3, 3] += geom.size[2] * normal
    if self._is_behind(pose):
      return
    (outline,) = views.outlines(self._corners[[mirror]], view)
    wanted = np.zeros_like(view.wanted)
    wanted[outline] = view.wanted[outline]
    view = view._replace(wanted=wanted)

    GL.glPushAttrib(GL.GL_ALL_ATTRIB_BITS)
    GL.glDisable(GL.GL_SCISSOR_TEST)
    GL.glClear(GL.GL_STENCIL_BUFFER_BIT)
    buffer.confine(view)
    self._mark_stencil(geom, pose)
    height = normal @ pose[:3, 3]
    GL.glEnable(GL.GL_CLIP_PLANE0)
    GL.glClipPlane(GL.GL_CLIP_PLANE0, np.append(-normal, height).astype(float))
    reflection = np.eye(4, dtype=np.float32)
    reflection[:3, :3] -= 2 * np.outer(normal, normal)
    reflection[:3, 3] = 2 * (np.outer(normal, normal) * pose[:3, 3]).sum(axis=1)
    GL.glPushMatrix()
    GL.glMultTransposeMatrixf(reflection)
    GL.glFrontFace(GL.GL_CW)
    buffer.place_lights(scene)
    below = np.append(normal, 1e-4 - height)[None]
    view = view._replace(matrix=buffer.matrix(self._size), hidden=(below,))
    reflected = self._choose(view, solid=())  # They may be clipped open.
    self._draw_lit(reflected, opaque, geom.reflectance)
    self._draw_blended(reflected, transparent, geom.reflectance)
    GL.glPopMatrix()
    GL.glPopAttrib()
    self._shapes.forget_finish()

  def _mark_stencil(self, mirror: mujoco.MjvGeom, pose: np.ndarray) -> None:
    """Confines drawing to a mirror's face."""
    GL.glEnable(GL.GL_STENCIL_TEST)
    GL.glStencilFunc(GL.GL_ALWAYS, 1, 0xFF)
    GL.glStencilOp(GL.GL_KEEP, GL.GL_KEEP, GL.GL_REPLACE)
    GL.glPushAttrib(GL.GL_ENABLE_BIT | GL.GL_COLOR_BUFFER_BIT)
    GL.glDisable(GL.GL_DEPTH_TEST)
    GL.glColorMask(False, False, False, False)
    buffer.push(pose)
    self._shapes.draw_plane(mirror)
    GL.glPopMatrix()
    GL.glPopAttrib()
    GL.glStencilFunc(GL.GL_EQUAL, 1, 0xFF)
    GL.glStencilOp(GL.GL_KEEP, GL.GL_KEEP, GL.GL_KEEP)

  def _draw_blended(
    self, chosen: _Chosen, geoms: Sequence[int], brightness: float = 1.0
  ) -> None:
    GL.glDepthMask(False)
    GL.glEnable(GL.GL_BLEND)
    GL.glBlendFunc(GL.GL_SRC_ALPHA, GL.GL_ONE_MINUS_SRC_ALPHA)
    # MuJoCo blends each twice: front to back, and back to front.
    self._draw_lit(chosen, [*geoms, *reversed(geoms)], brightness)
    GL.glDisable(GL.GL_BLEND)
    GL.glDepthMask(True)

  def _draw_lit(
    self, chosen: _Chosen, geoms: Sequence[int], brightness: float = 1.0
  ) -> None:
    for index in filter(chosen.__contains__, geoms):
      geom = self._geoms[index]
      rgba = geom.rgba.copy()
      rgba[:3] *= brightness
      if geom.type == shapes.PLANE and self._is_behind(self._poses[index]):
        rgba[3] *= 0.3
      with self._shapes.material(geom, rgba):
        self._draw(index, chosen[index])

  def _draw(self, index: int, triangles: np.ndarray | None) -> None:
    geom, pose = self._geoms[index], self._poses[index]
    buffer.push(pose)
    if triangles is not None:
      GL.glBindBuffer(GL.GL_ARRAY_BUFFER, self._meshes[geom.dataid // 2][0])
      GL.glInterleavedArrays(GL.GL_T2F_N3F_V3F, 0, ctypes.c_void_p(0))
      GL.glDrawElements(
        GL.GL_TRIANGLES, triangles.size, GL.GL_UNSIGNED_INT, triangles
      )
    elif geom.type == shapes.PLANE and self._is_behind(pose):
      GL.glCullFace(GL.GL_FRONT)
      self._shapes.draw(geom)
      GL.glCullFace(GL.GL_BACK)
    else:
      self._shapes.draw(geom)
    GL.glPopMatrix()


def _reflects(geom: mujoco.MjvGeom) -> bool:
  return geom.type in (shapes.PLANE, shapes.BOX) and geom.reflectance > 0
