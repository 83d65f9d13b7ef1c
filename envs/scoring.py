"""Keeps the score of a batch of episodes, in NumPy or JAX, for every suite."""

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
    wanted: Which columns of `reached` are goals, and not padding.
    first_ends: As `task.TaskSpec.first_goal_ends`.
    grasping: Whether the gripper touches a thing while told to close.
    grasped: Whether it has at any step.
  """

  steps: Any
  touched: Any
  reached: Any
  wanted: Any
  first_ends: Any
  grasping: Any
  grasped: Any


def start(specs: Sequence[task_lib.TaskSpec], things: int, goals: int) -> Score:
  """Returns the score of episodes that have not begun."""
  return Score(
    steps=np.zeros(len(specs), np.int32),
    touched=np.zeros((len(specs), things), np.int32),
    reached=np.zeros((len(specs), goals), bool),
    wanted=np.arange(goals) < np.array([[len(spec.goals)] for spec in specs]),
    first_ends=np.array([spec.first_goal_ends for spec in specs]),
    grasping=np.zeros(len(specs), bool),
    grasped=np.zeros(len(specs), bool),
  )


def update(
  score: Score, moved: Any, touching: Any, holding: Any, closing: Any
) -> tuple[Score, Any]:
  """Counts one step.

  Args:
    score: The score before it.
    moved: Which slots took it without diverging.
    touching: What the gripper touches after it, `[slots, things]`.
    holding: Which goals hold after it, `[slots, goals]`.
    closing: Which slots' grippers it told to close.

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
  grasping = xp.where(moved, closing & xp.any(touching, axis=1), score.grasping)
  return (
    score._replace(
      steps=steps,
      touched=touched,
      reached=reached,
      grasping=grasping,
      grasped=score.grasped | grasping,
    ),
    complete & xp.any(holding, axis=1),
  )


def verdict(
  score: Score, slot: int, spec: task_lib.TaskSpec, things: Sequence[str]
) -> task_lib.Verdict:
  """Reads one slot of a score that is on the host."""
  reached = [
    goal
    for goal, held in zip(spec.goals, score.reached[slot], strict=False)
    if held
  ]
  touched = sorted(zip(score.touched[slot].tolist(), things, strict=True))
  return task_lib.Verdict(
    success=any(goal.label == task_lib.FAITHFUL for goal in reached),
    reached=[goal.name for goal in reached],
    touched={name: step for step, name in touched if step},
  )
