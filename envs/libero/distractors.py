"""Adds some of LIBERO's other objects to a scene's images.

They are drawn and never simulated. An episode's physics is then the baseline's
to the bit, and both can share a batch.
"""

import copy
import dataclasses

import numpy as np

from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import perturbing
from vlatrace_jax.envs.libero import editing
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.libero import sources as sources_lib
from vlatrace_jax.envs.libero import start_sampling
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.rendering import messages

# A scene gets the first that it has nothing like, so no instruction fits them.
_CATEGORIES = (
  "popcorn",
  "macaroni_and_cheese",
  "moka_pot",
  "ketchup",
  "orange_juice",
  "wine_bottle",
  "cookies",
  "milk",
  "bbq_sauce",
  "butter",
  "chocolate_pudding",
  "salad_dressing",
)
_AREA = np.array([0.2, 0.3])  # Metres from the arena's origin, along x and y.
_ROOM = 0.1  # From the centre of any other object.
_ABOVE, _TRIES = 0.05, 500


class Distractors:
  """The objects that can be added to one scene.

  Attributes:
    bodies: Their names in `assembly`.
    assembly: The scene with them, as bodies that have no joints.
  """

  def __init__(self, layout: mjcf.Layout, sources: sources_lib.Sources):
    present = [category for _, category in layout.objects + layout.fixtures]
    absent = [
      category
      for category in _CATEGORIES
      if not any(category in other for other in present)
    ]
    self._layout = layout
    self._added = tuple(
      (f"distractor_{category}", category)
      for category in absent[: perturbing.MOST_DISTRACTORS]
    )
    self.bodies = tuple(scene.root_body(name) for name, _ in self._added)
    extended = dataclasses.replace(layout, objects=layout.objects + self._added)
    movable = mjcf.assemble(extended, sources)
    self._editor = scene_editor.SceneEditor(
      scene.compile_physics(movable, extended), extended
    )
    root = copy.deepcopy(movable.root)
    for body in self.bodies:
      element = mjcf.child(root, f"worldbody/body[@name='{body}']")
      element.remove(mjcf.child(element, "joint"))
    self.assembly = dataclasses.replace(movable, root=root)

  def place(
    self, start: engine.Start, perturbation: task_lib.Perturbation
  ) -> dict[str, messages.Pose]:
    """Returns the poses of those that are shown, on free spots, by body."""
    count = perturbing.distractor_count(perturbation)
    if count > len(self._added):
      raise task_lib.UnplayableError("the scene has nearly every distractor")
    editor, rng = self._editor, perturbation.rng()
    joints = [editor.model.joint(f"{name}_joint0") for name, _ in self._added]
    padding = np.zeros(7 * len(joints))
    qpos = np.insert(start.qpos, joints[0].qposadr[0], padding)
    editor.load(qpos, start.fixture_pos, start.fixture_quat)
    for number, (name, category) in enumerate(self._added):
      editor.pose(name)[3:] = start_sampling.upright(category)
      editing.put_away(editor, name, -20 - number)  # Apart from removed ones.
    poses = {}
    for index in rng.permutation(len(self._added))[:count]:
      name, _ = self._added[index]
      if not any(self._try_to_place(name, rng) for _ in range(_TRIES)):
        raise task_lib.UnplayableError("a distractor finds no room")
      pose = editor.pose(name).copy()
      poses[scene.root_body(name)] = (pose[:3], pose[3:])
    return poses

  def _try_to_place(self, name: str, rng: np.random.Generator) -> bool:
    editor, arena = self._editor, self._layout.arena
    point = rng.uniform(-_AREA, _AREA) + arena.origin
    for other, _ in self._layout.objects + self._added:
      distance = np.linalg.norm(editor.pose(other)[:2] - point)
      if other != name and distance < _ROOM:
        return False
    editor.pose(name)[:2] = point
    editor.set_height(name, arena.region_height + _ABOVE)
    if editor.overlapping(name, 0):
      return False
    return editor.lower(name, 2 * _ABOVE) == ["background"]
