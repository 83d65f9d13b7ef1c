"""How far each condition moves the actions, and how it changes their error.

Frames of one episode are alike, so every interval and test is over episodes.
"""

from collections.abc import Mapping
import dataclasses
import functools
from typing import Any

import numpy as np
import pandas

from vlatrace_jax import stats
from vlatrace_jax.probes.recordings import folder as folder_lib

ALL_JOINTS = "all"

# A movement is small if it is under this share of swapping all inputs, and also
# under the policy's own error. The second matters where actions are positions,
# which follow the state so closely that any other input's share is small.
_SMALL_SHARE = 0.1
# A joint is still if its deviation is under this share of the largest. Divided
# by that deviation, its jitter would outweigh the joints that do the work.
_STILL_SHARE = 1e-3


@dataclasses.dataclass(frozen=True)
class Effects:
  """The statistics of a folder.

  Attributes:
    folder: It must hold the baseline.
  """

  folder: folder_lib.Folder

  @functools.cached_property
  def frames(self) -> Mapping[str, np.ndarray]:
    """Each frame's `episode`, `step`, `recorded` actions and `baseline`."""
    return self.folder.read(folder_lib.FRAMES)

  @property
  def joints(self) -> list[str]:
    """The name of each value of an action."""
    return list(self.folder.manifest["dataset"]["joints"])

  @functools.cached_property
  def deviations(self) -> np.ndarray:
    """Each joint's standard deviation in the recorded actions."""
    return np.nanstd(self.frames["recorded"].astype(float), axis=(0, 1))

  @property
  def moves(self) -> np.ndarray:
    """Whether each joint moves enough to count among all joints."""
    return self.deviations > _STILL_SHARE * self.deviations.max()

  def over_joints(self, values: np.ndarray) -> np.ndarray:
    """Averages `[..., joints]` in standard deviations, over moving joints."""
    moves = self.moves
    if not moves.any():
      return np.full(values.shape[:-1], np.nan)
    return (values[..., moves] / self.deviations[moves]).mean(axis=-1)

  def summarize(
    self, values: np.ndarray, rows: Any = slice(None)
  ) -> tuple[np.ndarray, ...]:
    """Returns the mean of `[frames, ...]`, its interval's ends, and a p."""
    _, episodes = np.unique(self.frames["episode"][rows], return_inverse=True)
    totals, counts = np.zeros((2, episodes.max() + 1, *values.shape[1:]))
    np.add.at(totals, episodes, values)
    np.add.at(counts, episodes, 1)
    low, high = stats.ratio_interval(totals, counts)
    return values.mean(axis=0), low, high, stats.ratio_p(totals, counts)

  @functools.cached_property
  def baseline(self) -> pandas.DataFrame:
    """The baseline's error by joint, and that of always giving the median."""
    recorded = self.frames["recorded"]
    median = np.nanmedian(recorded, axis=(0, 1))
    error, low, high, _ = self._by_joint(
      _error(self.frames["baseline"], recorded)
    )
    return pandas.DataFrame(
      {
        "joint": [ALL_JOINTS, *self.joints],
        "error": error,
        "error_low": low,
        "error_high": high,
        "constant_error": self._by_joint(_error(median, recorded))[0],
        "deviation": [1, *self.deviations],
      }
    )

  @functools.cached_property
  def by_joint(self) -> pandas.DataFrame:
    """A row for each condition and joint, the first of them for all joints."""
    return pandas.concat(
      [
        self._of_condition(label, about["file"])
        for label, about in self.folder.manifest["conditions"].items()
      ],
      ignore_index=True,
    )

  @functools.cached_property
  def overall(self) -> pandas.DataFrame:
    """A row for each condition, with its `group` and `title`, by its label."""
    table = self.by_joint.iloc[:: 1 + len(self.joints)].drop(columns="joint")
    listed = self.folder.manifest["conditions"].values()
    for name in ("group", "title"):
      table[name] = [about[name] for about in listed]
    table["decided"] = stats.holm(table["p"].fillna(1)) < stats.ALPHA
    return table.set_index("condition", drop=False)

  @property
  def small_movement(self) -> float:
    """The movement under which an input is said to be hardly used."""
    everything = self.overall.at[folder_lib.SWAP_ALL, "moved"]
    return min(_SMALL_SHARE * everything, self.baseline.at[0, "error"])

  def _of_condition(self, label: str, file: str) -> pandas.DataFrame:
    stored = self.folder.read(file)
    rows, actions = stored["rows"], stored["actions"].astype(float)
    baseline = stored.get("baseline", self.frames["baseline"][rows])
    recorded = self.frames["recorded"][rows]
    moved = self._by_joint(np.abs(actions - baseline).mean(axis=1), rows)
    change = self._by_joint(
      _error(actions, recorded) - _error(baseline, recorded), rows
    )
    return pandas.DataFrame(
      {
        "condition": label,
        "joint": [ALL_JOINTS, *self.joints],
        "frames": len(rows),
        "episodes": len(set(self.frames["episode"][rows])),
        "moved": moved[0],
        "moved_low": np.maximum(moved[1], 0),
        "moved_high": moved[2],
        "error_change": change[0],
        "error_change_low": change[1],
        "error_change_high": change[2],
        "p": change[3],
      }
    )

  def _by_joint(
    self, values: np.ndarray, rows: Any = slice(None)
  ) -> tuple[np.ndarray, ...]:
    return self.summarize(
      np.column_stack([self.over_joints(values), values]), rows
    )


def _error(actions: np.ndarray, recorded: np.ndarray) -> np.ndarray:
  """Returns the mean absolute error, `[frames, joints]`, within episodes."""
  return np.nanmean(np.abs(actions - recorded.astype(float)), axis=1)
