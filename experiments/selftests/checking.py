"""What a check is, and the stored values that it compares with."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import pathlib
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.system import files

FORMAT_VERSION = 1
STORED = pathlib.Path(__file__).parent / "data"

Arrays = Mapping[str, np.ndarray]


class Options(NamedTuple):
  """Where LIBERO's files are, as for `envs.load`."""

  libero_root: files.PathLike | None = None
  robosuite_root: files.PathLike | None = None


class Measurement(NamedTuple):
  """A figure, which fails its check if it is over its limit or not a number."""

  name: str
  value: float
  limit: float = np.inf

  @property
  def passed(self) -> bool:
    """Whether it is within the limit."""
    return bool(self.value <= self.limit)


@dataclasses.dataclass(frozen=True)
class Outcome:
  """What a check found: figures, and sentences for people."""

  measurements: Sequence[Measurement] = ()
  notes: Sequence[str] = ()


class Check(NamedTuple):
  """One line of the report, named `GROUP` or `GROUP/...`."""

  name: str
  run: Callable[[], Outcome]


class NotApplicableError(Exception):
  """A check does not apply to this machine. The message says why."""


def rms_error(found: Any, expected: Any) -> float:
  """Returns the root mean square of a difference, in the arrays' own units."""
  found, expected = np.asarray(found, float), np.asarray(expected, float)
  if found.shape != expected.shape:
    raise ValueError(f"The shape is {found.shape}, not {expected.shape}.")
  return float(np.sqrt(np.mean(np.square(found - expected))))


def relative_error(found: Any, expected: Any) -> float:
  """Returns `rms_error` as a share of the expected values' own size."""
  return rms_error(found, expected) / rms_error(expected, 0 * expected)


def image_errors(
  found: np.ndarray, expected: np.ndarray, *, mean: float, patch: float
) -> list[Measurement]:
  """Compares `[images, side, side, 3]` in grey levels, given two limits.

  Args:
    found: This machine's images.
    expected: The stored ones.
    mean: For the worst image as a whole. A wrong light or texture exceeds it.
    patch: For the worst square of a sixteenth of the side. A missing object
      exceeds it.

  Returns:
    The two measurements.
  """
  difference = np.abs(found.astype(float) - expected)
  patches = shrink(difference, 16).mean(axis=-1)
  return [
    Measurement("mean error in grey levels", patches.mean((1, 2)).max(), mean),
    Measurement("error in the worst patch", patches.max(), patch),
  ]


def shrink(images: np.ndarray, side: int) -> np.ndarray:
  """Averages blocks of `[images, height, width, 3]`, down to `side` pixels."""
  block = images.shape[1] // side
  return images.reshape(-1, side, block, side, block, 3).mean(axis=(2, 4))


def read_stored(name: str) -> Arrays:
  """Returns a file of values that were recorded on a CPU."""
  file = STORED / f"{name}.npz"
  try:
    arrays = files.read_arrays(file)
    version = int(arrays["format_version"])
  except (OSError, ValueError, KeyError) as error:
    raise errors.UserError(
      f"{file} is missing or damaged ({error}). Reinstall vlatrace-jax."
    ) from None
  if version != FORMAT_VERSION:
    raise errors.UserError(
      f"{file} has format version {version}, and this release reads "
      f"{FORMAT_VERSION}. Reinstall vlatrace-jax."
    )
  return arrays
