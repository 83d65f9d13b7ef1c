"""A copy of a scene in which objects are placed, and left to settle."""

import copy

import mujoco
import numpy as np

from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine

_ROBOT = slice(controller.FINGERS.stop)
_SETTLING_SECONDS = 1.0
_DEEPEST = 0.002  # Metres. What lies at rest sinks in by less.
_STRIDE = 0.001


class SceneEditor:
  """Moves the objects of a start, outside any episode.

  Attributes:
    model: Its own model.
    data: Its state.
  """

  def __init__(self, physics_scene: engine.PhysicsScene, layout: mjcf.Layout):
    self.model, self._fixtures = (
      copy.copy(physics_scene.model),
      list(physics_scene.fixtures),
    )
    self.data = mujoco.MjData(self.model)
    names = scene.instance_names(layout)
    by_body = scene.instance_of_body(self.model, layout)
    self._owners = np.array(
      [
        names[by_body.get(self.model.body(body).name, 0)]
        for body in self.model.geom_bodyid
      ]
    )

  def load(self, qpos: np.ndarray, pos: np.ndarray, quat: np.ndarray) -> None:
    """Sets the joints and the fixtures' poses, with nothing moving."""
    mujoco.mj_resetData(self.model, self.data)
    self.data.qpos[:] = qpos
    self.model.body_pos[self._fixtures] = pos
    self.model.body_quat[self._fixtures] = quat

  def pose(self, name: str) -> np.ndarray:
    """Returns an object's position and quaternion, to read or write."""
    return self.data.joint(f"{name}_joint0").qpos

  def heights(self, name: str) -> tuple[float, float]:
    """Returns the lowest and highest point of a thing's collision shapes."""
    model, data = self.model, self.data
    mujoco.mj_kinematics(model, data)
    own = (self._owners == name) & (model.geom_contype > 0)
    upward, boxes = data.geom_xmat[own, 6:], model.geom_aabb[own]
    middle = data.geom_xpos[own, 2] + (upward * boxes[:, :3]).sum(axis=1)
    half = (np.abs(upward) * boxes[:, 3:]).sum(axis=1)
    return float((middle - half).min()), float((middle + half).max())

  def set_height(self, name: str, height: float) -> None:
    """Puts an object's lowest point at a height."""
    self.pose(name)[2] += height - self.heights(name)[0]

  def overlapping(self, name: str, depth: float = _DEEPEST) -> list[str]:
    """Returns the instances that a thing sinks into by more than `depth`."""
    mujoco.mj_kinematics(self.model, self.data)
    mujoco.mj_collision(self.model, self.data)
    contact = self.data.contact
    pairs = self._owners[contact.geom[contact.dist < -depth]]
    return sorted(set(pairs[(pairs == name).any(axis=1)].ravel()) - {name})

  def lower(self, name: str, most: float) -> list[str]:
    """Lowers an object until it almost touches, and returns what it touches."""
    for _ in range(int(most / _STRIDE)):
      self.pose(name)[2] -= _STRIDE
      if found := self.overlapping(name, 0):
        self.pose(name)[2] += _STRIDE
        return found
    return []

  def settle(self) -> bool:
    """Lets time pass with the robot held still. False if physics broke down."""
    model, data = self.model, self.data
    robot = data.qpos[_ROBOT].copy()
    for _ in range(round(_SETTLING_SECONDS / model.opt.timestep)):
      mujoco.mj_step(model, data)
      data.qpos[_ROBOT], data.qvel[_ROBOT] = robot, 0
    return not data.warning.number.any()
