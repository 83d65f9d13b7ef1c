"""LIBERO, with masks drawn by MuJoCo."""

from __future__ import annotations

from typing import Any

import numpy as np
from vla_eval.benchmarks.libero import benchmark
from vlatrace_client import probing

_CAMERAS = {"agentview": "agentview", "wrist": "robot0_eye_in_hand"}
_PREFIXES = {"robot0_": "arm", "mount0_": "mount", "gripper0_": "gripper"}
_GEOM = 5  # MuJoCo's mjOBJ_GEOM.


class Libero(probing.Probing, benchmark.LIBEROBenchmark):
  """See `probing.Probing`."""

  def pick(self, tasks: list[dict], task: int, trial: int) -> dict:
    """See `probing.Probing`."""
    return {**tasks[task], "fixture_seed": self.env_seed + 10_000 * trial}

  def reset(self, task: dict) -> Any:
    """Places fixtures by the trial, and not by how many episodes came first."""
    usual = self.env_seed
    self.env_seed: int = task["fixture_seed"]
    try:
      if self._env is not None:
        self._env.seed(self.env_seed)
      return super().reset(task)
    finally:
      self.env_seed = usual

  def draw_masks(self, raw: Any, cameras: dict[str, Any]) -> dict[str, Any]:
    """See `probing.Probing`."""
    simulator, model = self._env.env, self._env.sim.model
    things = {**simulator.objects_dict, **simulator.fixtures_dict}
    instances = ["background", *things, *probing.ROBOT]
    roots = {thing.root_body: name for name, thing in things.items()}
    owners = {}
    for geom, body in enumerate(model.geom_bodyid):
      name = model.body_id2name(body)
      part = _PREFIXES.get(name[: name.find("_") + 1])
      root = model.body_id2name(model.body_rootid[body])
      owners[geom] = part or roots.get(root, "background")
    masks = {}
    for key, image in cameras.items():
      height, width, _ = image.shape
      drawn = self._env.sim.render(
        width, height, camera_name=_CAMERAS[key], segmentation=True
      )
      geoms = np.where(drawn[..., 0] == _GEOM, drawn[..., 1], -1)
      # The same half turn that vla-eval gives the image.
      masks[key] = probing.relabel(geoms[::-1, ::-1], owners, instances)
    problem = simulator.parsed_problem
    return {
      "masks": masks,
      "instances": instances,
      "targets": problem["obj_of_interest"],
      "goal": problem["goal_state"],
      "settled": problem["initial_state"],
      "kinds": {name: thing.category_name for name, thing in things.items()},
      "regions": {
        name: region["target"] if region["target"] in things else ""
        for name, region in problem["regions"].items()
      },
    }
