"""Each episode's actions, and where they took the hand and the objects."""

import pathlib
from typing import NamedTuple

import numpy as np

from vlatrace_jax import failures
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

FOLDER = "trajectories"


class Trajectory(NamedTuple):
  """What happened in an episode.

  Attributes:
    actions: Those that were executed, `[steps, values]`.
    path: What they did, if the environment keeps that.
  """

  actions: np.ndarray
  path: failures.Path | None


def write(folder: pathlib.Path, key: store.Key, trajectory: Trajectory) -> None:
  """Stores actions exactly, and positions to about a millimetre."""
  actions, path = trajectory
  if (actions.astype(np.float32) == actions).all():
    actions = actions.astype(np.float32)
  arrays = {"actions": actions}
  if path is not None:
    arrays |= path._asdict() | {
      "things": np.array(path.things),
      "hand": path.hand.astype(np.float16),
      "positions": path.positions.astype(np.float16),
    }
  # Waiting for the disk after every episode would hold up a fast sweep.
  files.write_arrays(file(folder, key), arrays, compressed=True, sync=False)


def read(folder: pathlib.Path, key: store.Key) -> Trajectory | None:
  """Returns None if it was not kept, and raises `ValueError` if damaged."""
  if not file(folder, key).exists():
    return None
  arrays = files.read_arrays(file(folder, key))
  path = None
  if "things" in arrays:
    path = failures.Path(
      things=tuple(arrays["things"].tolist()),
      hand=arrays["hand"].astype(np.float32),
      positions=arrays["positions"].astype(np.float32),
      touching=arrays["touching"],
      subgoals=arrays["subgoals"],
    )
  return Trajectory(arrays["actions"], path)


def file(folder: pathlib.Path, key: store.Key) -> pathlib.Path:
  """Returns where an episode's trajectory is kept."""
  return folder / FOLDER / key.condition_digest / f"{artifacts.stem(key)}.npz"
