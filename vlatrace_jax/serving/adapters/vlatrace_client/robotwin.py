"""RoboTwin 2.0, with masks drawn by SAPIEN, and with poses as actions."""

from __future__ import annotations

from typing import Any
from unittest import mock

import numpy as np
from vla_eval.benchmarks.robotwin import benchmark
from vlatrace_client import probing

# The attribute that holds each task's one object.
_TARGETS = {
  "click_alarmclock": "alarm",
  "click_bell": "bell",
  "grab_roller": "roller",
  "lift_pot": "pot",
  "press_stapler": "stapler",
}
# Finding solvable seeds runs the expert, so conditions share them.
_SOLVABLE: dict[tuple, list[dict]] = {}


class RoboTwin(probing.Probing, benchmark.RoboTwinBenchmark):
  """See `probing.Probing`."""

  def __init__(self, action_type: str, max_steps: int, **others: Any):
    # Poses need the planner that `fast_init` leaves out.
    super().__init__(**{"fast_init": action_type == "qpos", **others})
    self._action_type, self._max_steps = action_type, max_steps
    self.test_num = 1 + max(trial for _, trial in self._starts)

  def stock_tasks(self) -> list[dict]:
    """See `probing.Probing`."""
    key = (self.task_name, self.task_config, self.seed, self.instruction_type)
    if len(_SOLVABLE.get(key, ())) < self.test_num:
      _SOLVABLE[key] = super().stock_tasks()
    return _SOLVABLE[key]

  def pick(self, tasks: list[dict], task: int, trial: int) -> dict:
    """See `probing.Probing`."""
    return tasks[trial]

  def reset(self, task: dict) -> Any:
    """Begins an episode."""
    raw = super().reset(task)
    self._env.step_lim = self._max_steps
    return raw

  def step(self, action: dict) -> Any:
    """Executes the whole action, which vla-eval would cut to 14 joints."""
    take = self._env.take_action

    def take_whole(*_: Any, **__: Any) -> None:
      take(np.array(action["actions"]), action_type=self._action_type)

    with mock.patch.object(self._env, "take_action", take_whole):
      return super().step(action)

  def make_obs(self, raw: Any, task: dict) -> dict:
    """Adds each hand's position, quaternion and gripper."""
    if raw is None:  # A step that `render_every` skips.
      return super().make_obs(raw, task)
    poses = [
      raw["endpose"][f"{side}_{part}"]
      for side in ("left", "right")
      for part in ("endpose", "gripper")
    ]
    return {**super().make_obs(raw, task), "poses": np.hstack(poses)}

  def get_metadata(self) -> dict[str, Any]:
    """Returns the limit that the server asked for."""
    return {**super().get_metadata(), "max_steps": self._max_steps}

  def draw_masks(self, raw: Any, cameras: dict[str, Any]) -> dict[str, Any]:
    """See `probing.Probing`."""
    simulator, robot = self._env, self._env.robot
    name = _TARGETS[self.task_name]
    thing = getattr(simulator, name).actor
    parts = [thing]
    if hasattr(thing, "get_links"):  # The pot is jointed.
      parts = [link.entity for link in thing.get_links()]
    owners = {part.per_scene_id: name for part in parts}
    for link in robot.left_entity.get_links() + robot.right_entity.get_links():
      of_hand = link.get_name() in robot.gripper_name
      owners[link.entity.per_scene_id] = "gripper" if of_hand else "arm"
    rig = simulator.cameras
    lenses = {
      "head_camera": rig.static_camera_list[
        rig.static_camera_name.index("head_camera")
      ],
      "left_camera": rig.left_camera,
      "right_camera": rig.right_camera,
    }
    instances = ["background", name, *probing.ROBOT]
    masks = {
      key: probing.relabel(
        lenses[key].get_picture("Segmentation")[..., 1], owners, instances
      )
      for key in cameras
    }
    return {"masks": masks, "instances": instances, "targets": [name]}
