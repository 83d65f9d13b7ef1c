"""SimplerEnv, with the segmentation that it draws for its own overlay."""

from __future__ import annotations

from typing import Any

from vla_eval.benchmarks.simpler import benchmark
from vlatrace_client import probing

_CAMERA = "3rd_view_camera"
_STAGE = ("ground", "goal_site", "", "arena")


class Simpler(probing.Probing, benchmark.SimplerEnvBenchmark):
  """See `probing.Probing`."""

  def pick(self, tasks: list[dict], task: int, trial: int) -> dict:
    """See `probing.Probing`."""
    return tasks[0]

  def reset(self, task: dict) -> Any:
    """Begins an episode, unless the simulator has ignored the controller."""
    raw = super().reset(task)
    if self.control_mode not in (None, self._env.unwrapped.control_mode):
      raise RuntimeError(
        f"This SimplerEnv lacks {self.control_mode}, and would take poses for "
        "moves. Use X-VLA's fork, as in vla-eval's simpler-xvla image."
      )
    return raw

  def draw_masks(self, raw: Any, cameras: dict[str, Any]) -> dict[str, Any]:
    """See `probing.Probing`."""
    simulator = self._env.unwrapped
    # What the photograph covers is background, the sink included.
    covered = (*_STAGE, *simulator.rgb_always_overlay_objects)
    owners = {
      actor.id: actor.name
      for actor in simulator.get_actors()
      if actor.name not in covered
    }
    instances = ["background", *sorted(set(owners.values())), *probing.ROBOT]
    for link in simulator.agent.robot.get_links():
      of_hand = any(word in link.name for word in ("gripper", "finger", "ee_"))
      owners[link.id] = "gripper" if of_hand else "arm"
    named = (
      simulator.episode_source_obj.name,
      simulator.episode_target_obj.name,
    )
    targets = [name for name in named if name in instances]
    actors = raw["image"][_CAMERA]["Segmentation"][..., 1]
    return {
      "masks": {"primary": probing.relabel(actors, owners, instances)},
      "instances": instances,
      "targets": targets,
      "goal": [["on", *targets]],
    }
