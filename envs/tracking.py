"""Keeps the path of each episode in a batch, for every suite."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import failures
from vlatrace_jax import task as task_lib


class Poses(NamedTuple):
  """Some slots after one step. See `failures.Path` for the other fields.

  Attributes:
    subgoals: Whether each predicate holds, `[slots, goals, predicates]`.
  """

  hand: Any
  positions: Any
  touching: Any
  subgoals: Any


class Tracker:
  """The poses of every slot at every step, in arrays that grow as needed."""

  def __init__(self, slots: int, things: Sequence[str]):
    self._things = tuple(things)
    self._steps = np.zeros(slots, int)
    self._history: list[np.ndarray] = []

  def reset(self, slot: int) -> None:
    """Forgets a slot's episode."""
    self._steps[slot] = 0

  def add(self, slots: np.ndarray, poses: Poses) -> None:
    """Appends a step to some slots, given a row of poses for each."""
    if not len(slots):
      return
    steps = self._steps[slots]
    if not self._history:
      self._history = [
        np.zeros((len(self._steps), 1, *field.shape[1:]), field.dtype)
        for field in poses
      ]
    if steps.max() == self._history[0].shape[1]:
      self._history = [
        np.concatenate([past, np.zeros_like(past)], axis=1)
        for past in self._history
      ]
    for past, field in zip(self._history, poses, strict=True):
      past[slots, steps] = field
    self._steps[slots] += 1

  def path(self, slot: int, spec: task_lib.TaskSpec) -> failures.Path | None:
    """Returns a slot's episode so far, or None before its first step."""
    if not self._steps[slot]:
      return None
    hand, positions, touching, subgoals = (
      past[slot, : self._steps[slot]].copy() for past in self._history
    )
    predicates = [goal.predicates for goal in spec.goals]
    asked = predicates.index(spec.asked) if spec.asked else 0
    return failures.Path(
      things=self._things,
      hand=hand,
      positions=positions,
      touching=touching,
      subgoals=subgoals[:, asked, : len(spec.asked)],
    )
