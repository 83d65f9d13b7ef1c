"""openpi's `adapt_to_pi`: an ALOHA's values as π0 was pretrained on them.

Each arm has six joints and a gripper. The constants are the robot's, as openpi
has them.
"""

import numpy as np

WIDTH = 14

_SIGNS = np.array([1, -1, -1, 1, 1, 1, 1] * 2)
_GRIPPERS = [6, 13]
# A gripper's state is a share of the fingers' travel, in meters. Its command is
# a share of its motor's travel, in radians. Each pair is closed, then open.
_FINGER_ENDS = (0.01844, 0.058)
_COMMAND_ENDS = (-0.6213, 1.491)
_PRETRAINED_ENDS = (0.5476, 1.6296)
# The linkage between the motor and a finger, in meters.
_LINK, _HORN = 0.036, 0.022


def state_to_model(state: np.ndarray) -> np.ndarray:
  """Converts the robot's state, `[14]`."""
  state = state * _SIGNS
  closed, opened = _FINGER_ENDS
  finger = closed + state[_GRIPPERS] * (opened - closed)
  sine = (_HORN**2 + finger**2 - _LINK**2) / (2 * _HORN * finger)
  state[_GRIPPERS] = _share(np.arcsin(sine.clip(-1, 1)), _PRETRAINED_ENDS)
  return state


def actions_to_robot(actions: np.ndarray) -> np.ndarray:
  """Converts the model's actions, `[horizon, 14]`."""
  actions = actions * _SIGNS
  # Unlike the state's, these are radians already, counted from closed.
  angles = actions[:, _GRIPPERS] + _PRETRAINED_ENDS[0]
  actions[:, _GRIPPERS] = _share(angles, _COMMAND_ENDS)
  return actions


def _share(values: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
  return (values - ends[0]) / (ends[1] - ends[0])
