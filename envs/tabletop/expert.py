"""A scripted expert. It has no memory, so one image decides its action."""

import numpy as np

from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import scene

# The fingertips, or a carried object, then clear whatever lies on the table.
_HOVER = 0.06
_CLOSE_ENOUGH = 0.01


def act(
  configuration: scene.Configuration,
  goal: np.ndarray,
  aim_error: np.ndarray | float = 0.0,
) -> np.ndarray:
  """Returns the next action of each episode.

  Args:
    configuration: The episodes, along a leading axis.
    goal: Their goals, `[episodes, 2, 2]`.
    aim_error: How far off it sees its target, `[episodes, 3]`. Demonstrations
      use this to get into trouble, and then show the way out.

  Returns:
    `[episodes, 7]`.
  """
  subgoals = goals.survey(configuration, goal)
  rows, current = np.arange(len(goal)), subgoals.placed[:, 0].astype(int)
  position, destination, held, placed = (
    field[rows, current] for field in subgoals
  )
  hand = arm.pose(configuration.qpos)[:, :3]
  to_go = np.where(held[:, None], destination - position, position - hand)
  to_go += aim_error
  across, above = np.linalg.norm(to_go[:, :2], axis=1), -to_go[:, 2]

  # A funnel: high while far away, and slow sideways while low.
  is_open = arm.opening(configuration.qpos) > 1.7 * scene.FINGER_TRAVEL
  height = np.clip(2.5 * (across - _CLOSE_ENOUGH), 0, _HOVER)
  height = np.where(held | is_open, height, _HOVER)
  pace = np.clip(1 - (height - above - 0.015) / 0.03, 0, 1)
  move = np.clip(to_go / arm.STRIDE[:3], -1, 1) * pace[:, None]
  move[:, 2] = np.clip((height - above) / arm.STRIDE[2], -1, 1)

  arrived = (across < 1.2 * _CLOSE_ENOUGH) & (above < 1.2 * _CLOSE_ENOUGH)
  closed = np.where(held, ~arrived, arrived & is_open)
  # Once all is placed, it backs away.
  move[placed], closed[placed] = (0, 0, 0.5), False

  action = np.zeros((len(goal), arm.ACTION_WIDTH), np.float32)
  action[:, :3], action[:, 6] = move, np.where(closed, 1, -1)
  return action
