"""SimplerEnv, with the segmentation that it draws for its own overlay."""

from __future__ import annotations

from typing import Any

from vla_eval.benchmarks.simpler import benchmark
from vlatrace_client import probing

_CAMERA = "3rd_view_camera"
_STAGE = ("ground", "goal_site", "", "arena")
_MOVES = "arm_pd_ee_target_delta_pose_align2_gripper_pd_joint_pos"
_SINK_CAMERA_HEIGHT = 0.39  # In metres. X-VLA's fork has it lower.


class Simpler(probing.Probing, benchmark.SimplerEnvBenchmark):
  """See `probing.Probing`."""

  def pick(self, tasks: list[dict], task: int, trial: int) -> dict:
    """See `probing.Probing`."""
    return tasks[0]

  def reset(self, task: dict) -> Any:
    """Begins an episode, unless the simulator has another controller."""
    raw = super().reset(task)
    simulator = self._env.unwrapped
    # The original and X-VLA's fork each impose their own, and say nothing.
    if self.control_mode not in (None, simulator.control_mode):
      raise RuntimeError(
        f"This SimplerEnv lacks {self.control_mode}, and would take poses for "
        "moves. Use X-VLA's fork, as in vla-eval's simpler-xvla image."
      )
    if self.control_mode is None and simulator.control_mode != _MOVES:
      raise RuntimeError(
        f"This SimplerEnv has the controller {simulator.control_mode}, and "
        "would take moves for poses. Use the original, not X-VLA's fork."
      )
    if "sink" in simulator.robot_uid:
      height = simulator.agent.config.cameras[0].p[2]
      task["sink_camera_moved"] = abs(height - _SINK_CAMERA_HEIGHT) > 1e-3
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
