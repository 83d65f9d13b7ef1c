"""The paper's five tasks of RoboTwin 2.0, for two arms. A gripper opens at 1.

OFT commands joints. X-VLA commands poses, for which the client must be ours.
"""

from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import robot as robot_lib
from vlatrace_jax.serving import adapter
from vlatrace_jax.serving import wire
from vlatrace_jax.serving.adapters import rotations

_TASKS = (
  "click_alarmclock",
  "click_bell",
  "grab_roller",
  "lift_pot",
  "press_stapler",
)
_STEPS = 400  # Each task's, in RoboTwin's `_eval_step_limit.yml`.
_XVLA_CLOSES_ABOVE = 0.7
_JOINTS = tuple(
  f"{side}_{joint}"
  for side in ("left", "right")
  for joint in [*(f"joint_{number}" for number in range(6)), "gripper"]
)


class Adapter(adapter.Adapter):
  """See `adapter.Adapter`."""

  client = "robotwin:RoboTwin"
  cameras = {  # noqa: RUF012
    "main": "head_camera",
    "wrist": "left_camera",
    "second_wrist": "right_camera",
  }
  families = ("openvla_oft", "xvla")
  tasks = tuple(env.Task(name, name.replace("_", " ")) for name in _TASKS)
  trials = most_trials = 100
  one_task_at_a_time = True
  robot = robot_lib.Robot(tuple(cameras), state=_JOINTS, actions=_JOINTS)

  @property
  def instruction_varies(self) -> bool:
    """X-VLA is told the task's name, and others a wording for each episode."""
    return not self._is_xvla

  def usual_steps(self, task: int) -> int:
    """See `adapter.Adapter`."""
    return _STEPS

  def client_parameters(self) -> dict[str, Any]:
    """See `adapter.Adapter`."""
    # RoboTwin's own evaluation of OFT words its instructions anew.
    return {"seed": self.env_seed, "instruction_type": "unseen"}

  def own_client_parameters(self, task: int | None) -> dict[str, Any]:
    """See `adapter.Adapter`."""
    return super().own_client_parameters(task) | {
      "action_type": "ee" if self._is_xvla else "qpos",
      "max_steps": self.step_limit(0),
    }

  def identify(self, task: wire.Fields) -> adapter.Start:
    """Names a start by its seed: vla-eval's own class does not number them."""
    number, seed = self._task_number(task.text("name")), task.count("seed")
    trial = task.count("trial") if "trial" in task else None
    # X-VLA's authors tell it the task's name.
    said = self.tasks[number].instruction if self._is_xvla else None
    return adapter.Start(number, trial, f"seed {seed}", seed, said)

  def state(self, seen: wire.Fields, last: np.ndarray | None) -> np.ndarray:
    """Returns each arm's six joints and gripper."""
    if not self._is_xvla:
      return seen.vector("joint_state", 14)
    if "poses" not in seen:
      raise errors.UserError(
        "X-VLA commands poses, and vla-eval's own RoboTwin class takes joints "
        "only. Run the config that the server wrote into its folder."
      )
    arms = seen.vector("poses", 16).reshape(2, 8)
    if last is not None:  # Its authors feed it the poses that it asked for.
      arms[:, :7] = self.command(last, 0).reshape(2, 8)[:, :7]
    # The released model learned quaternions read with w last, though RoboTwin
    # has it first. `command` makes the same mistake backwards.
    sixes = map(
      rotations.to_six, map(rotations.Rotation.from_quat, arms[:, 3:7])
    )
    return np.hstack([arms[:, :3], list(sixes), 1 - 2 * arms[:, 7:]]).ravel()

  def command(self, action: np.ndarray, task: int) -> np.ndarray:
    """See `adapter.Adapter`."""
    if not self._is_xvla:
      return action
    arms = action.reshape(2, 10)
    turns = [rotations.from_six(arm[3:9]).as_quat() for arm in arms]
    grippers = np.where(arms[:, 9:] > _XVLA_CLOSES_ABOVE, -1.0, 1.0)
    return np.hstack([arms[:, :3], turns, grippers]).ravel()

  def hand(self, seen: wire.Fields) -> np.ndarray | None:
    """Returns the left hand's position, if the client sends it."""
    return seen.vector("poses", 16)[:3] if "poses" in seen else None
