"""Changes a scene so that Warp draws it as nearly as it can like OpenGL."""

import mujoco
import numpy as np
from PIL import Image

from vlatrace_jax.envs.rendering import messages

_COLOUR = mujoco.mjtTextureRole.mjTEXROLE_RGB
# About what a pixel of the wrist camera covers, close up. An object's whole
# surface is laid out on a texture that is twice as wide as the object.
_TEXEL_METRES, _UNFOLDED = 0.001, 2


def switched_geom(site: str) -> str:
  """Returns the name of the geom that stands in for a site."""
  return f"{site} (site)"


def compile_scene(scene: messages.VisualScene) -> mujoco.MjModel:
  """Returns the model, with a geom of the same name for each switched site."""
  spec = mujoco.MjSpec.from_string(scene.xml)
  for site in map(spec.site, scene.switched_sites):
    site.parent.add_geom(
      name=switched_geom(site.name),
      type=site.type,
      size=site.size,
      pos=site.pos,
      quat=site.quat,
      rgba=site.rgba,
      group=1,
      contype=0,
      conaffinity=0,
    )
  model = spec.compile()
  model.geom_contype[:] = model.geom_conaffinity[:] = 0
  # Warp draws a shape opaque or not at all.
  for colours in (model.geom_rgba, model.mat_rgba):
    colours[:, 3] = colours[:, 3] >= 0.5
  _shrink_textures(model)
  _match_highlights(model)
  # Warp compiles its tracer anew, for half a minute, for each pair of planes.
  near = model.vis.map.znear * model.stat.extent
  model.stat.extent = 1
  model.vis.map.znear, model.vis.map.zfar = float(f"{near:.0e}"), 100
  return model


def capped_materials(
  model: mujoco.MjModel, data: mujoco.MjData, camera: int
) -> dict[str, np.ndarray]:
  """Returns `mat_rgba` and `mat_emission` for an image, dimmed as in OpenGL.

  OpenGL caps the light before it applies a texture, and Warp only afterwards.
  So a material whose brightest face passes the cap is dimmed until it meets it,
  and glows a little to make up for that on its other faces.

  Args:
    model: From `compile_scene`.
    data: Its poses.
    camera: The one that takes the image.
  """
  colours, glow = model.mat_rgba.copy(), model.mat_emission.copy()
  headlight = model.vis.headlight
  planes = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
  flat = planes | (model.geom_type == mujoco.mjtGeom.mjGEOM_BOX)
  # Of geoms that share a material, the last and largest decides.
  order = np.argsort(model.geom_size.max(axis=1))
  textured = order[_textures(model)[order] >= 0]
  geoms = dict(zip(model.geom_matid[textured], textured, strict=True))
  for material, geom in geoms.items():
    normal, place = np.array([0.0, 0.0, 1.0]), data.geom_xpos[geom]
    if flat[geom]:
      half = (
        np.array([np.inf, np.inf, 0]) if planes[geom] else model.geom_size[geom]
      )
      normal, place = _spot_in_view(data, geom, half, camera)
    share, rays = _lights(model, data, place)
    light = share * np.maximum(-rays @ normal, 0) @ model.light_diffuse
    if headlight.active:
      facing = max(data.cam_xmat[camera, 2::3] @ normal, 0)
      light += headlight.ambient + facing * headlight.diffuse
    tint = colours[material, :3].mean()
    level = tint * (light.mean() + glow[material])
    if level > 1:
      # All of a flat face is at the cap, and only part of a curved one.
      even = (1 - 1 / level) * (1 if flat[geom] else 0.5)
      dimming = (1 - even) / level
      colours[material, :3] *= dimming
      glow[material] += even / (tint * dimming)
  return {"mat_rgba": colours, "mat_emission": glow}


def _spot_in_view(
  data: mujoco.MjData, geom: int, half: np.ndarray, camera: int
) -> tuple[np.ndarray, np.ndarray]:
  """Returns a slab's normal, and its point nearest to an image's middle."""
  frame, eye = data.geom_xmat[geom].reshape(3, 3), data.cam_xpos[camera]
  normal, back = frame[:, half.argmin()], data.cam_xmat[camera, 2::3]
  height = (eye - data.geom_xpos[geom]) @ normal
  normal = normal * np.sign(height)
  aim = eye - back * abs(height) / max(back @ normal, 0.5)
  within = np.clip((aim - data.geom_xpos[geom]) @ frame, -half, half)
  return normal, data.geom_xpos[geom] + frame @ within


def _textures(model: mujoco.MjModel) -> np.ndarray:
  """Returns each geom's texture, or -1."""
  return np.append(model.mat_texid[:, _COLOUR], -1)[model.geom_matid]


def _pixels(model: mujoco.MjModel, texture: int) -> np.ndarray:
  """Returns a texture's bytes, to read or write."""
  sides = model.tex_height, model.tex_width, model.tex_nchannel
  shape = [side[texture] for side in sides]
  stored = model.tex_data[model.tex_adr[texture] :]
  return stored[: np.prod(shape)].reshape(shape)


def _shrink_textures(model: mujoco.MjModel) -> None:
  """Averages away detail that would sparkle, since Warp has no mipmaps."""
  textures = _textures(model)
  for texture in set(textures) - {-1}:
    # A plane has no radius, and keeps its texture.
    radii, pixels = (
      model.geom_rbound[textures == texture],
      _pixels(model, texture),
    )
    needed = 2 * radii.max() * _UNFOLDED / _TEXEL_METRES
    factor = int(min(pixels.shape[:2]) // needed) if radii.all() else 1
    if factor > 1 and pixels.shape[2] > 1:
      small = np.asarray(Image.fromarray(pixels).reduce(factor))
      model.tex_height[texture], model.tex_width[texture] = small.shape[:2]
      _pixels(model, texture)[:] = small


def _match_highlights(model: mujoco.MjModel) -> None:
  """Gives materials the highlights that OpenGL's fixed pipeline gives them."""
  data = mujoco.MjData(model)
  mujoco.mj_kinematics(model, data)
  mujoco.mj_comPos(model, data)
  mujoco.mj_camlight(model, data)
  for material in set(model.geom_matid) - {-1}:
    properties = model.mat(material)
    if properties.shininess == 0:
      # Such a highlight covers all that a light reaches. Warp leaves it out.
      place = data.geom_xpos[model.geom_matid == material].mean(axis=0)
      light = _lights(model, data, place)[0] @ model.light_specular
      light += model.vis.headlight.specular * bool(model.vis.headlight.active)
      properties.emission += (
        properties.specular
        * light.mean()
        / max(properties.rgba[:3].mean(), 0.01)
      )
    elif properties.texid[_COLOUR] >= 0:
      # OpenGL multiplies a highlight by the texture, and Warp does not.
      properties.specular *= (
        _pixels(model, properties.texid[_COLOUR])[..., :3].mean() / 255
      )


def _lights(
  model: mujoco.MjModel, data: mujoco.MjData, place: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """Returns the share of each light that reaches a place, and its direction."""
  rays = place - data.light_xpos
  rays /= np.linalg.norm(rays, axis=1, keepdims=True)
  cosine = (rays * data.light_xdir).sum(axis=1)
  within = cosine > np.cos(np.radians(model.light_cutoff))
  beam = within * np.abs(cosine) ** model.light_exponent
  spot = model.light_type == mujoco.mjtLightType.mjLIGHT_SPOT
  share = np.where(spot, beam, 1) * model.light_active
  return share, np.where(spot[:, None], rays, data.light_xdir)
