"""The parts of a scene that a mask or a knockout can name."""

from collections.abc import Collection

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.interventions import base

TARGET, DISTRACTOR = "target", "distractor"

_GROUPS = (TARGET, DISTRACTOR, *env.INSTANCES_OF_REGION)
_NO_OBJECTS = frozenset().union(*env.INSTANCES_OF_REGION.values())


def instances(name: str, scene: base.Scene) -> np.ndarray:
  """Returns which of a scene's instances a name stands for, as booleans."""
  chosen = set(_members(name, scene))
  return np.array([instance in chosen for instance in scene.instances], bool)


def check(name: str, resources: base.Resources) -> None:
  """Refuses a name that stands for nothing in one of a run's tasks."""
  if name in _GROUPS and name != DISTRACTOR:
    return
  for suite, tasks in resources.tasks:
    for task in tasks:
      objects = env.probed(suite).scenery(task)
      scene = base.Scene(
        instances=tuple(objects.things),
        targets=env.targets(suite, task),
        objects=objects,
      )
      if not instances(name, scene).any():
        raise errors.UserError(
          f"{suite.name} task {task} has no {name}. Leave the task out of "
          f"{errors.option('tasks')}, or choose from: "
          f"{', '.join([*_GROUPS, *objects.things])}."
        )


def _members(name: str, scene: base.Scene) -> Collection[str]:
  if name == TARGET:
    return scene.targets
  if name == DISTRACTOR:
    return set(scene.instances) - _NO_OBJECTS - set(scene.targets)
  if name in env.INSTANCES_OF_REGION:
    return env.INSTANCES_OF_REGION[name]
  if scene.objects is not None and (found := scene.objects.find(name)):
    return scene.objects.instances([found])
  return [name]
