"""Files of starts that the original LIBERO reached after its warm-up.

A file holds one task: an array for each field of `engine.Start`, with a leading
trial axis, and what it was recorded from.
"""

from collections.abc import Mapping
import dataclasses
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.system import files

FORMAT_VERSION = 1
SHIPPED = catalog.DATA / "starts"

_FIELDS = tuple(field.name for field in dataclasses.fields(engine.Start))


@dataclasses.dataclass(frozen=True)
class Recording:
  """The starts of one task.

  Attributes:
    starts: One for each trial.
    versions: The versions of `mujoco` and `robosuite` that settled them.
  """

  starts: tuple[engine.Start, ...]
  versions: Mapping[str, str]


def cache_folder() -> pathlib.Path:
  """Returns where `vlatrace settle` records by default."""
  return files.cache_dir() / "starts"


def path(
  folder: pathlib.Path, suite: str, env_seed: int, task: int
) -> pathlib.Path:
  """Returns where a folder of recordings keeps one task."""
  return folder / suite / f"seed{env_seed}" / f"task{task:02d}.npz"


def write(
  file: pathlib.Path, task_name: str, env_seed: int, arrays: Mapping[str, Any]
) -> None:
  """Publishes the arrays that the original's worker returned."""
  with files.replacing(file) as scratch, scratch.open("wb") as stream:
    np.savez_compressed(
      stream,
      format_version=FORMAT_VERSION,
      task_name=task_name,
      env_seed=env_seed,
      **arrays,
    )


def read(file: pathlib.Path, task_name: str, env_seed: int) -> Recording:
  """Reads a recording, which must be of this task and seed."""
  try:
    stored = files.read_arrays(file)
    if stored["format_version"] != FORMAT_VERSION:
      raise errors.UserError(
        f"{file} has format version {stored['format_version']}. Upgrade "
        "vlatrace-jax to read it."
      )
    if (stored["task_name"], stored["env_seed"]) != (task_name, env_seed):
      raise ValueError(
        f"it is of {stored['task_name']} at seed {stored['env_seed']}"
      )
    for array in stored.values():
      array.flags.writeable = False
    trials = zip(*(stored[field] for field in _FIELDS), strict=True)
    return Recording(
      starts=tuple(engine.Start(*values) for values in trials),
      versions={
        package: str(stored[f"{package}_version"])
        for package in ("mujoco", "robosuite")
      },
    )
  except errors.UserError:
    raise
  except (KeyError, ValueError) as error:
    raise errors.UserError(
      f"{file} is not a recording of {task_name} at seed {env_seed} ({error}). "
      "Delete it and run `vlatrace settle` again."
    ) from None
