"""The variables that are read out, as columns of numbers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlatrace_jax import observations
from vlatrace_jax import robot
from vlatrace_jax.system import names as names_lib

NAMES = (
  "target_position",
  "target_identity",
  "hand_position",
  "hand_orientation",
  "holding",
  "failure",
)
# A class in fewer episodes would be missing from a fit or from its scoring.
FEWEST_EPISODES = 3

_LEAST_RANGE = 1e-4  # Metres or radians. Less is the simulator's noise.

Arrays = Mapping[str, np.ndarray]


class Variable(NamedTuple):
  """What one read-out predicts.

  Attributes:
    name: One of `NAMES`.
    columns: The name of each of its values, such as `hand_position_x`.
    values: `[frames, values]`. A class is 1 where it holds, and else 0.
    scored: The frames that it is fitted and scored on.
    is_class: Whether its values are classes.
  """

  name: str
  columns: Sequence[str]
  values: np.ndarray
  scored: np.ndarray
  is_class: bool = False


def find(
  seen: Arrays, names: Sequence[str]
) -> tuple[list[Variable], list[str]]:
  """Returns the variables that can be read out, and notes on the others."""
  found, notes = [], []
  for name in names:
    variable = _variable(seen, name)
    if variable is None:
      notes.append(f"{name} is left out: the environment does not report it.")
    elif problem := _why_unreadable(variable, episodes_of(seen)):
      notes.append(f"{name} is left out: {problem}.")
    else:
      found.append(variable)
  return found, notes


def of_recording(frames: Sequence[observations.Frame]) -> list[Variable]:
  """Returns a dataset's state and action, without the joints that are still."""
  found = []
  for name in ("state", "action"):
    values = [getattr(frame, name) for frame in frames]
    if values[0] is not None:
      joints = [str(joint) for joint in range(len(values[0]))]
      found.append(_vector(name, np.array(values, float), joints))
  return [variable for variable in found if variable.columns]


def episodes_of(seen: Arrays) -> np.ndarray:
  """Numbers each frame's episode, in the order of tasks and trials."""
  starts = np.stack([seen["task"], seen["trial"]], axis=1)
  return np.unique(starts, axis=0, return_inverse=True)[1].ravel()


def _variable(seen: Arrays, name: str) -> Variable | None:
  state = seen["measured_state"]
  has_pose = state.shape[1:] == (robot.SINGLE_ARM.state_width,)
  if name == "hand_position" and has_pose:
    return _vector(name, state[:, :3])
  if name == "hand_orientation" and has_pose:
    return _vector(name, state[:, 3:6])
  if name == "target_position" and name in seen:
    return _vector(name, seen[name])
  if name == "target_identity" and "target" in seen:
    classes = np.unique(seen["target"])
    return Variable(
      name=name,
      columns=[f"{name}_{names_lib.file_name(target)}" for target in classes],
      values=(seen["target"][:, None] == classes).astype(float),
      scored=np.ones(len(state), bool),
      is_class=True,
    )
  if name == "holding" and name in seen:
    return _yes_or_no(name, seen[name], np.ones(len(state), bool))
  if name == "failure":
    # A failure runs to the limit, so to be there late would give it away.
    tasks, lengths = seen["task"], seen["episode_steps"]
    shortest = np.array([lengths[tasks == task].min() for task in tasks])
    failed = seen["outcome"] == "failure"
    return _yes_or_no(name, failed, seen["step"] < shortest)
  return None


def _vector(
  name: str, values: np.ndarray, axes: Sequence[str] = "xyz"
) -> Variable:
  varies = np.ptp(values, axis=0) > _LEAST_RANGE
  columns = np.array([f"{name}_{axis}" for axis in axes])[varies].tolist()
  return Variable(name, columns, values[:, varies], np.ones(len(values), bool))


def _yes_or_no(name: str, holds: np.ndarray, scored: np.ndarray) -> Variable:
  values = holds[:, None].astype(float)
  return Variable(name, [name], values, scored, is_class=True)


def _why_unreadable(variable: Variable, episodes: np.ndarray) -> str | None:
  values, episodes = variable.values[variable.scored], episodes[variable.scored]
  if not np.ptp(values, axis=0).any():
    return "it is the same in every frame"
  if variable.is_class:
    fewest = min(
      len(set(episodes[column == answer]))
      for column in values.T
      for answer in (0, 1)
    )
    if fewest < FEWEST_EPISODES:
      return (
        f"its rarest answer occurs in {fewest} of the episodes, and "
        f"{FEWEST_EPISODES} are needed. Run more trials"
      )
  return None
