"""Writes a `Look` into a model, in place of the one before."""

import mujoco
import numpy as np

from vlatrace_jax.envs.rendering import messages

_HIDDEN_GROUP = 0


class Looks:
  """Changes one model's cameras, lights, surfaces and optional bodies."""

  def __init__(self, model: mujoco.MjModel, scene: messages.VisualScene):
    self._model = model
    self._materials = {
      surface: [model.material(name).id for name in names]
      for surface, names in scene.surfaces.items()
    }
    self._optional_geoms = {
      name: model.body_rootid[model.geom_bodyid] == model.body(name).id
      for name in scene.optional_bodies
    }
    headlight = model.vis.headlight
    self._light_colours = [
      *(model.light_ambient, model.light_diffuse, model.light_specular),
      *(headlight.ambient, headlight.diffuse, headlight.specular),
    ]
    changed = [
      *self._light_colours,
      *(model.light_pos, model.light_dir, model.cam_pos, model.cam_quat),
      *(model.mat_rgba, model.geom_group),
    ]
    self._originals = [(array, array.copy()) for array in changed]

  def apply(self, look: messages.Look) -> None:
    """Makes the model look so. Poses must be computed afterwards."""
    model = self._model
    for array, original in self._originals:
      array[:] = original
    for name, (position, quaternion) in look.camera_poses.items():
      model.camera(name).pos = position
      model.camera(name).quat = quaternion / np.linalg.norm(quaternion)
    if look.light_gain is not None:
      for colours in self._light_colours:
        colours *= look.light_gain
    if look.light_turn is not None:
      for vectors in (model.light_pos, model.light_dir):
        vectors[:] = vectors @ look.light_turn.T
    for surface, tint in look.tints.items():
      model.mat_rgba[self._materials[surface], :3] *= tint
    for name, geoms in self._optional_geoms.items():
      if name in look.shown_bodies:
        model.body(name).pos, model.body(name).quat = look.shown_bodies[name]
      else:
        model.geom_group[geoms] = _HIDDEN_GROUP
