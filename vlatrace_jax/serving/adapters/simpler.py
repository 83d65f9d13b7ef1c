"""SimplerEnv's four Bridge tasks. Its gripper opens at +1."""

from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import robot as robot_lib
from vlatrace_jax.serving import adapter
from vlatrace_jax.serving import wire
from vlatrace_jax.serving.adapters import rotations

# Each task's instruction, its step limit, and from what value X-VLA's own
# client closes the gripper.
_TASKS = {
  "widowx_carrot_on_plate": ("put carrot on plate", 60, 0.95),
  "widowx_put_eggplant_in_basket": (
    "put eggplant into yellow basket",
    120,
    0.8,
  ),
  "widowx_spoon_on_towel": ("put the spoon on the towel", 60, 0.7),
  "widowx_stack_cube": ("stack the green block on the yellow block", 60, 0.91),
}
_INSTRUCTIONS, _STEPS, _XVLA_CLOSES_FROM = zip(*_TASKS.values(), strict=True)
_XVLA_STEPS = 1200
# Only X-VLA's fork of the simulator has this controller, which takes Euler
# angles. Bridge's hand frame is a quarter turn from the simulator's.
_ABSOLUTE = "arm_pd_ee_target_base_pose_gripper_pd_joint_pos"
_TO_SIMULATOR = np.array([0, np.pi / 2, 0])


class Adapter(adapter.Adapter):
  """See `adapter.Adapter`."""

  client = "simpler:Simpler"
  cameras = {"main": "primary"}  # noqa: RUF012
  robot = robot_lib.Robot(
    cameras=tuple(cameras),
    state=("x", "y", "z", "qw", "qx", "qy", "qz", "gripper"),
    actions=(*robot_lib.POSE, "gripper"),
  )
  families = ("openvla", "xvla")
  tasks = tuple(map(env.Task, _TASKS, _INSTRUCTIONS))
  trials = most_trials = 24
  one_task_at_a_time = True

  @property
  def stops_at_success(self) -> bool:
    """SimplerEnv scores the last step, and X-VLA's authors any step."""
    return self._is_xvla

  def usual_steps(self, task: int) -> int:
    """See `adapter.Adapter`."""
    return _XVLA_STEPS if self._is_xvla else _STEPS[task]

  def client_parameters(self) -> dict[str, Any]:
    """See `adapter.Adapter`."""
    parameters: dict[str, Any] = {
      "send_state": True,
      "success_mode": "early_stop" if self.stops_at_success else "truncation",
    }
    if self.max_steps or self._is_xvla:  # Else each task has its own.
      parameters["max_episode_steps"] = self.step_limit(0)
    if self._described.absolute_actions:
      parameters["control_mode"] = _ABSOLUTE
    return parameters

  def identify(self, task: wire.Fields) -> adapter.Start:
    """See `adapter.Adapter`."""
    number = self._task_number(task.text("task_name"))
    trial = task.count("episode_idx")
    caveat = ""
    if "sink_camera_moved" in task:
      is_moved = task.switch("sink_camera_moved")
      if is_moved != self._is_xvla:
        whose = "X-VLA's fork" if is_moved else "the original SimplerEnv"
        caveat = f"the sink's camera stands as in {whose}"
    return adapter.Start(
      number, trial, f"episode {trial}", trial, caveat=caveat
    )

  def state(self, seen: wire.Fields, last: np.ndarray | None) -> np.ndarray:
    """Returns position, a quaternion (w first) and the gripper's opening."""
    state = seen.vector("states", 8)
    if not self._is_xvla:
      return state
    if last is not None:  # Its authors feed it the pose that it asked for.
      return np.pad(last[:10], (0, 10))
    return np.pad([*state[:3], 1, 0, 0, 1, 0, 0], (0, 11))

  def command(self, action: np.ndarray, task: int) -> np.ndarray:
    """See `adapter.Adapter`."""
    if not self._is_xvla:
      return np.append(action[:6], 1.0 if action[6] > 0 else -1.0)
    angles = rotations.from_six(action[3:9]).as_euler("xyz") + _TO_SIMULATOR
    opens = action[9] < _XVLA_CLOSES_FROM[task]
    return np.array([*action[:3], *angles, 1.0 if opens else -1.0])
