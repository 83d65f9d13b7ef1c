"""CALVIN's chains of five subtasks. A trial is one of its 1,000 chains.

Policies give CALVIN's own `rel_actions`, whose gripper opens at +1, against
LIBERO's -1. `vla-eval` takes metres and radians instead; and for absolute poses
an axis-angle, and a gripper that closes at +1.
"""

import re
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import robot as robot_lib
from vlatrace_jax.serving import adapter
from vlatrace_jax.serving import wire
from vlatrace_jax.serving.adapters import rotations

_CHAIN = 5
# What an action of 1 stands for: `max_rel_pos` and `max_rel_orn` in calvin_env.
_SCALE = np.repeat([0.02, 0.05], 3)
_XVLA_CLOSES_FROM = 0.8


class Adapter(adapter.Adapter):
  """See `adapter.Adapter`."""

  client = "calvin:Calvin"
  cameras = {"main": "rgb_static", "wrist": "rgb_gripper"}  # noqa: RUF012
  robot = robot_lib.Robot(
    cameras=tuple(cameras),
    state=(*robot_lib.POSE, "gripper_width", "gripper_command"),
    actions=(*robot_lib.POSE, "gripper"),
  )
  tasks = (env.Task("chains", "five subtasks in a row"),)
  trials = most_trials = 1000
  phrases = (
    "red block",
    "blue block",
    "pink block",
    "sliding door",
    "sliding cabinet",
    "drawer",
    "handle",
    "switch",
    "light bulb",
    "button",
    "led light",
    "turn on",
    "turn off",
    "open",
    "close",
    "left",
    "right",
  )

  @property
  def instruction_varies(self) -> bool:
    """Each subtask has its own."""
    return True

  def usual_steps(self, task: int) -> int:
    """Returns the limit of each subtask."""
    return 720 if self._is_xvla else 360

  def client_parameters(self) -> dict[str, Any]:
    """See `adapter.Adapter`."""
    return {
      "ep_len": self.step_limit(0),
      "send_wrist_image": "wrist" in self._described.cameras,
      "send_state": True,
      "absolute_action": self._described.absolute_actions,
    }

  def identify(self, task: wire.Fields) -> adapter.Start:
    """Returns a start whose fingerprint lists its subtasks, if sent."""
    trial = task.count("seq_idx")
    if "eval_sequence" not in task:  # vla-eval's own class leaves it out.
      return adapter.Start(0, trial, f"chain_{trial}", trial)
    chain = task.texts("eval_sequence")
    if len(chain) != _CHAIN or not re.fullmatch(r"\w{5,200}", "".join(chain)):
      raise errors.UserError(f"'eval_sequence' must name {_CHAIN} subtasks.")
    return adapter.Start(0, trial, " ".join(chain), trial)

  def state(self, seen: wire.Fields, last: np.ndarray | None) -> np.ndarray:
    """Returns position, Euler angles, the gripper's width and its command."""
    state = seen.vector("states", 8)
    if not self._is_xvla:
      return state
    if last is not None:  # Its authors feed it the pose that it asked for.
      return np.pad(last[:10], (0, 10))
    six = rotations.to_six(rotations.Rotation.from_euler("xyz", state[3:6]))
    return np.pad([*state[:3], *six, state[7] > 0], (0, 10))

  def command(self, action: np.ndarray, task: int) -> np.ndarray:
    """See `adapter.Adapter`."""
    if self._is_xvla:
      turn = rotations.from_six(action[3:9])
      closes = action[9] >= _XVLA_CLOSES_FROM
    elif self._described.absolute_actions:
      turn = rotations.Rotation.from_euler("xyz", action[3:6])
      closes = action[6] <= 0
    else:
      return np.append(action[:6] * _SCALE, 1.0 if action[6] > 0 else -1.0)
    return np.array([*action[:3], *turn.as_rotvec(), 1.0 if closes else -1.0])

  def reached(self, start: adapter.Start, metrics: wire.Fields) -> list[str]:
    """See `adapter.Adapter`."""
    done = metrics.count("completed_subtasks")
    if done > _CHAIN or metrics.switch("success") != (done == _CHAIN):
      raise errors.UserError(
        f"A chain succeeds with {_CHAIN} subtasks, and the client's 'success' "
        f"does not fit its {done}."
      )
    names = start.fingerprint.split()
    if len(names) != _CHAIN:
      names = [f"subtask {place + 1}" for place in range(_CHAIN)]
    return names[:done]
