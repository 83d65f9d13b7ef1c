"""Says what lies where, as in `red cube at 3 17 and plate at 12 4`."""

import random

import numpy as np

from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import scene

_CELL = 0.015  # Metres. Cells count from the back left corner of arm's reach.
_NAMED_IN_EACH = 5  # Of seven things; as many as fit the shortest prompt.


def describe(configurations: scene.Configuration, seed: str) -> list[str]:
  """Returns a caption for each, which names some things in a random order."""
  rng, colors = random.Random(seed), list(scene.COLORS)
  points = np.concatenate(
    [
      scene.object_positions(configurations.qpos)[..., :2],
      configurations.places,
      arm.pose(configurations.qpos)[:, None, :2],
    ],
    axis=1,
  )
  points = np.clip(points, arm.LOWEST[:2], arm.HIGHEST[:2]) - arm.LOWEST[:2]
  captions = []
  for cells, paints in zip(
    (points // _CELL).astype(int).tolist(),
    configurations.colors.tolist(),
    strict=True,
  ):
    names = [
      f"{colors[paint]} {shape}"
      for paint, shape in zip(paints, scene.SHAPES, strict=True)
    ]
    things = list(zip([*names, *scene.PLACES, "gripper"], cells, strict=True))
    chosen = rng.sample(things, _NAMED_IN_EACH)
    captions.append(
      " and ".join(f"{name} at {x} {y}" for name, (x, y) in chosen)
    )
  return captions
