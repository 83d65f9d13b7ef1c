"""openpi's `norm_stats.json`: finding it, and scaling by it."""

import dataclasses
import hashlib
import json
import pathlib
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import robot
from vlatrace_jax.models import options as options_lib

FILE_NAME = "norm_stats.json"
_PADDED_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class Quantiles:
  """The 1st and 99th percentiles of each value, which map to -1 and 1."""

  low: np.ndarray
  high: np.ndarray
  epsilon: float = 1e-6

  def normalize(self, x: np.ndarray) -> np.ndarray:
    """Scales to about [-1, 1], without clipping."""
    return (x - self.low) / (self.high - self.low + self.epsilon) * 2 - 1

  def unnormalize(self, x: Any) -> Any:
    """Undoes `normalize`, and drops the model's padding."""
    x = x[..., : len(self.low)]
    return (x + 1) / 2 * (self.high - self.low + self.epsilon) + self.low


@dataclasses.dataclass(frozen=True)
class Moments:
  """The mean and standard deviation of each value, which map to 0 and 1."""

  mean: np.ndarray
  deviation: np.ndarray
  epsilon: float = 1e-6

  # Run folders hold a digest of these two, so they must stay as they are.

  @property
  def low(self) -> np.ndarray:
    """About the values that map to -1."""
    return self.mean - self.deviation

  @property
  def high(self) -> np.ndarray:
    """About the values that map to 1."""
    return self.mean + self.deviation + 2 * self.epsilon

  def normalize(self, x: np.ndarray) -> np.ndarray:
    """Scales to a deviation of 1."""
    return (x - self.mean) / (self.deviation + self.epsilon)

  def unnormalize(self, x: Any) -> Any:
    """Undoes `normalize`, and drops the model's padding."""
    x = x[..., : len(self.mean)]
    return x * (self.deviation + self.epsilon) + self.mean


@dataclasses.dataclass(frozen=True)
class Statistics:
  """How a dataset's state and actions are scaled."""

  state: Quantiles | Moments
  actions: Quantiles | Moments

  def digest(self) -> str:
    """Returns a digest of the numbers, however their file was laid out."""
    numbers = np.concatenate(
      [self.state.low, self.state.high, self.actions.low, self.actions.high]
    )
    return hashlib.sha256(numbers.astype("<f8").tobytes()).hexdigest()


class Column(NamedTuple):
  """What a file says of the state, or of the actions.

  Attributes:
    scaling: How the model's family scales it.
    ranges: Its quantiles, if the file has them.
  """

  scaling: Quantiles | Moments
  ranges: tuple[robot.Range, ...]


def candidates(assets: pathlib.Path) -> dict[str, pathlib.Path]:
  """Returns the statistics under a folder, by asset id."""
  return {
    file.parent.relative_to(assets).as_posix(): file
    for file in sorted(assets.rglob(FILE_NAME))
  }


def choose(assets: pathlib.Path, asset_id: str | None) -> pathlib.Path:
  """Returns a checkpoint's only statistics, or those that its config names."""
  found = candidates(assets)
  if asset_id in found:
    return found[asset_id]
  if len(found) == 1:
    return next(iter(found.values()))
  if not found:
    raise options_lib.NotFineTunedError(
      f"There is no {FILE_NAME} under {assets}. Pass the one that the "
      f"checkpoint was trained with as {errors.option('norm_stats')}."
    )
  raise options_lib.NotFineTunedError(
    f"{assets} holds several sets of statistics: {', '.join(found)}. Choose "
    f"one with {errors.option('norm_stats')}. A base checkpoint has none for "
    "LIBERO."
  )


def read(
  file: pathlib.Path, name: str, *, width: int | None, by_moments: bool
) -> Column:
  """Reads one part of a file.

  Args:
    file: A `norm_stats.json`.
    name: `state` or `actions`.
    width: How many values the robot has, or None if the file is to say.
    by_moments: Whether the model scales by mean and deviation, as π0 does.
  """
  try:
    stored = json.loads(file.read_bytes())["norm_stats"][name]
    if not by_moments:
      quantiles = _quantiles(stored, name, width)
      return Column(quantiles, _ranges(quantiles))
    mean, deviation = _pair(stored, name, ("mean", "std"), width)
    if (deviation < 0).any():
      raise ValueError(f"the deviations of {name!r} are negative")
    has_quantiles = stored.get("q01") is not None
    return Column(
      Moments(mean, deviation),
      _ranges(_quantiles(stored, name, len(mean))) if has_quantiles else (),
    )
  except (KeyError, TypeError, ValueError) as error:
    reason = f"it has no {error}" if isinstance(error, KeyError) else error
    raise errors.UserError(
      f"{file} is not openpi's statistics for this config's robot: {reason}. "
      f"Pass the right file as {errors.option('norm_stats')}. For a robot of "
      f"your own, name its cameras with {errors.option('camera_names')}."
    ) from None


def _ranges(quantiles: Quantiles) -> tuple[robot.Range, ...]:
  return tuple(
    zip(quantiles.low.tolist(), quantiles.high.tolist(), strict=True)
  )


def _quantiles(stored: dict, name: str, width: int | None) -> Quantiles:
  if stored["q01"] is None or stored["q99"] is None:
    raise ValueError(f"its {name} have no quantiles, which π0.5 scales by")
  low, high = _pair(stored, name, ("q01", "q99"), width)
  if (low > high).any():
    raise ValueError(f"the quantiles of {name!r} are not in order")
  return Quantiles(low, high)


def _pair(
  stored: dict, name: str, keys: tuple[str, str], width: int | None
) -> np.ndarray:
  """Returns two statistics of each value, `[2, width]`, without padding."""
  pair = np.array([stored[key] for key in keys], np.float64)
  if pair.ndim != 2 or not pair.any() or not np.isfinite(pair).all():
    raise ValueError(
      f"{name!r} is not a list of finite numbers, or is all zero"
    )
  found = pair.shape[1]
  # Older files are padded with zeros to the model's width.
  if found >= _PADDED_WIDTH or (width is not None and found > width):
    found = int(np.flatnonzero(pair.any(axis=0))[-1]) + 1
  if width not in (None, found):
    raise ValueError(f"{name!r} has {found} values, not {width}")
  return pair[:, :found]
