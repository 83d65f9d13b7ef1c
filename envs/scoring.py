"""Keeps the score of a batch of episodes, in NumPy or JAX, for every world."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import task as task_lib


class Score(NamedTuple):
  """Every field has a leading slot axis.

  Attributes:
    steps: Actions executed.
    touched: The step after which the gripper first touched each thing, or 0.
    reached: Whether each goal has held.
    wanted: Which of those places hold a goal at all.
    first_ends: As `task.TaskSpec.first_goal_ends`.
  """

  steps: Any
  touched: Any
  reached: Any
  wanted: Any
  first_ends: Any


def start(
  played: Sequence[task_lib.TaskSpec], things: int, goals: int
) -> Score:
  """Returns the score of episodes that have not begun."""
  return Score(
    steps=np.zeros(len(played), np.int32),
    touched=np.zeros((len(played), things), np.int32),
    reached=np.zeros((len(played), goals), bool),
    wanted=np.arange(goals) < np.array([[len(it.goals)] for it in played]),
    first_ends=np.array([it.first_goal_ends for it in played]),
  )


def update(
  score: Score, moved: Any, touching: Any, holding: Any
) -> tuple[Score, Any]:
  """Counts one step.

  Args:
    score: The score before it.
    moved: Which slots took it soundly.
    touching: What the gripper touches after it, `[slots, things]`.
    holding: Which goals hold after it, `[slots, goals]`.

  Returns:
    The new score, and the slots whose goals end their episode at this step.
  """
  xp = score.steps.__array_namespace__()
  steps = score.steps + moved
  first = moved[:, None] & touching & (score.touched == 0)
  holding = holding & moved[:, None] & score.wanted
  reached = score.reached | holding
  complete = xp.all(reached == score.wanted, axis=1) | score.first_ends
  touched = xp.where(first, steps[:, None], score.touched)
  return (
    score._replace(steps=steps, touched=touched, reached=reached),
    complete & xp.any(holding, axis=1),
  )


def verdict(
  score: Score, slot: int, brief: task_lib.TaskSpec, things: Sequence[str]
) -> task_lib.Verdict:
  """Reads one slot of a score that is on the host."""
  reached = [
    goal
    for goal, held in zip(brief.goals, score.reached[slot], strict=False)
    if held
  ]
  touched = sorted(zip(score.touched[slot].tolist(), things, strict=True))
  return task_lib.Verdict(
    success=any(goal.label == task_lib.FAITHFUL for goal in reached),
    reached=[goal.name for goal in reached],
    touched={name: step for step, name in touched if step},
  )
