"""openpi's `norm_stats.json`: finding it, and scaling by its quantiles."""

import dataclasses
import hashlib
import json
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import options as options_lib

FILE_NAME = "norm_stats.json"
_ACTION_WIDTH = 7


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
class Statistics:
  """The quantiles of a LIBERO data set."""

  state: Quantiles
  actions: Quantiles

  def digest(self) -> str:
    """Returns a digest of the numbers, however their file was laid out."""
    numbers = np.concatenate(
      [self.state.low, self.state.high, self.actions.low, self.actions.high]
    )
    return hashlib.sha256(numbers.astype("<f8").tobytes()).hexdigest()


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


def read(file: pathlib.Path, state_width: int = 8) -> Statistics:
  """Reads a file, which must be of one arm's state and actions."""
  try:
    stored = json.loads(file.read_bytes())["norm_stats"]
    return Statistics(
      state=_quantiles(stored["state"], "state", state_width),
      actions=_quantiles(stored["actions"], "actions", _ACTION_WIDTH),
    )
  except (KeyError, TypeError, ValueError) as error:
    reason = f"it has no {error}" if isinstance(error, KeyError) else error
    raise errors.UserError(
      f"{file} is not openpi's statistics for LIBERO or CALVIN: {reason}. Pass "
      f"the right file as {errors.option('norm_stats')}."
    ) from None


def _quantiles(stored: dict, name: str, width: int) -> Quantiles:
  if stored["q01"] is None or stored["q99"] is None:
    raise ValueError(f"its {name} have no quantiles, which π0.5 scales by")
  bounds = np.array([stored["q01"], stored["q99"]], np.float64)
  # Older files are padded with zeros to the model's width.
  if bounds.ndim != 2 or bounds.shape[1] < width or bounds[:, width:].any():
    raise ValueError(f"{name!r} has {bounds[0].size} values, not {width}")
  if not np.isfinite(bounds).all() or (bounds[0] > bounds[1]).any():
    raise ValueError(f"the quantiles of {name!r} are not finite and in order")
  return Quantiles(*bounds[:, :width])
