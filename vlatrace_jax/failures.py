"""Names how an episode failed, by the rules in docs/failures.md."""

from typing import NamedTuple

import numpy as np

from vlatrace_jax import task as task_lib

UNKNOWN = "unknown"
# What the policy did in each kind, from the least progress to the most.
KINDS = {
  "touched_nothing": "touched nothing",
  "wrong_object": "went for the wrong object",
  "never_lifted": "never lifted the object",
  "never_operated": "left the drawer, door or knob unfinished",
  "dropped": "dropped the object",
  "never_released": "never let go of the object",
  "wrong_place": "put the object in the wrong place",
  "finished_part": "finished only part",
  UNKNOWN: "failed in an unknown way",
}

LIFT_METRES = 0.02
FALL_METRES = 0.03
# Contacts flicker, so a gap of this many steps is not a release.
_FLICKER_STEPS = 2
# The predicates that are reached by carrying their first argument.
_CARRYING = ("on", "in", "up")


class Path(NamedTuple):
  """Where the hand and the objects were after each step of an episode.

  Attributes:
    things: The names of the objects and fixtures.
    hand: Its position in metres, `[steps, 3]`. The last axis points up.
    positions: Those of the things, `[steps, things, 3]`.
    touching: Whether the gripper touches each, `[steps, things]`.
    subgoals: Whether each predicate of `TaskSpec.asked` holds, `[steps,
      predicates]`.
  """

  things: tuple[str, ...]
  hand: np.ndarray
  positions: np.ndarray
  touching: np.ndarray
  subgoals: np.ndarray


class Lift(NamedTuple):
  """One time that the gripper raised a thing. Steps count from 1.

  Attributes:
    thing: Its name.
    step: After which it was first high enough.
    release_step: After which the gripper no longer touched it, or None.
    fell: Whether it then fell, before it was touched again.
  """

  thing: str
  step: int
  release_step: int | None
  fell: bool


def lifts(path: Path) -> list[Lift]:
  """Returns every lift of an episode, in order."""
  found = []
  for column in np.flatnonzero(path.touching.any(axis=0)):
    height = path.positions[:, column, 2]
    touches = np.flatnonzero(path.touching[:, column])
    breaks = np.flatnonzero(np.diff(touches) > _FLICKER_STEPS + 1) + 1
    grips = np.split(touches, breaks)
    next_grips = [grip[0] for grip in grips[1:]] + [len(height)]
    for grip, next_grip in zip(grips, next_grips, strict=True):
      # From where it lay, since it may have been put down higher or lower.
      raised = height[grip] - height[max(grip[0] - 1, 0)] > LIFT_METRES
      if not raised.any():
        continue
      last = int(grip[-1])
      found.append(
        Lift(
          thing=path.things[column],
          step=int(grip[raised][0]) + 1,
          release_step=last + 2 if last + 1 < len(height) else None,
          fell=bool(height[last] - height[last:next_grip].min() > FALL_METRES),
        )
      )
  return sorted(found, key=lambda lift: lift.step)


def kind(
  spec: task_lib.TaskSpec,
  objects: task_lib.SceneObjects,
  verdict: task_lib.Verdict,
  path: Path | None,
) -> str:
  """Returns one of `KINDS` for an episode that failed.

  Args:
    spec: Its task, with any edit.
    objects: What its scene holds.
    verdict: What it touched and reached.
    path: Without one, only the first two kinds can be told.
  """
  to_do = [subgoal for subgoal in spec.asked if subgoal not in objects.settled]
  if path is not None and len(path.subgoals):
    newly_holds = path.subgoals[-1] & ~path.subgoals[0]
    if newly_holds.any() and len(spec.asked) > 1:
      return "finished_part"
  if not verdict.touched:
    return "touched_nothing"
  if not to_do:
    return UNKNOWN

  def owners(names: list[str]) -> set[str | None]:
    return {objects.owners.get(name, name) for name in names}

  named = owners(list(task_lib.names_in(to_do)))
  if named.isdisjoint(verdict.touched):
    return "wrong_object"
  if path is None:
    return UNKNOWN
  to_carry = owners([words[1] for words in to_do if words[0] in _CARRYING])
  all_lifts = lifts(path)
  right_lifts = [lift for lift in all_lifts if lift.thing in to_carry]
  # The episode failed, so any goal that it reached was not the one asked for.
  reached_other_goal = bool(verdict.reached)
  if not right_lifts:
    if all_lifts or reached_other_goal:
      return "wrong_object"
    return "never_lifted" if to_carry else "never_operated"
  if reached_other_goal:
    return "wrong_place"
  if right_lifts[-1].release_step is None:
    return "never_released"
  return "dropped" if right_lifts[-1].fell else "wrong_place"
