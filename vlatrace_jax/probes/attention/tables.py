"""Pools the localization sums of a run's episodes."""

import itertools
from typing import Any

import numpy as np
import pandas

from vlatrace_jax import patches
from vlatrace_jax import stats
from vlatrace_jax import tokens
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import artifacts

ALL, MEAN = "all", "mean"

_AXES = ("phase", "layer", "camera", "patch_rule", "region", "metric")


def tables(run: run_lib.Run) -> dict[str, pandas.DataFrame]:
  """Returns `localization.csv` and `attention_mass.csv`, if they have rows."""
  settings = run.manifest.attention
  pooled, by_role = [], []
  for (label, suite), entries in run.cells.items() if settings else ():
    stored = {}
    for entry in run_lib.judged(entries):
      file = artifacts.attention_file(
        run.record.folder, settings, entry.key, "sums"
      )
      if file.exists():
        stored[entry.key] = artifacts.read_arrays(file)
    if not stored:
      continue
    cell = {"condition": label, "suite": suite}
    sums = np.stack([it["sums"] for it in stored.values()])
    tasks = np.array([key.task for key in stored])
    whole = _rows(sums, settings, layers=True)
    pooled.append(whole.assign(**cell, task=ALL))
    pooled += [
      _rows(sums[tasks == task], settings, layers=False).assign(
        **cell, task=str(task)
      )
      for task in np.unique(tasks)
    ]
    mass = np.sum([it["by_role"] for it in stored.values()], 0, float)
    mass /= sum(it["replans"] for it in stored.values())
    by_role += [
      cell
      | {"layer": layer, "keys": tokens.Role(role).name.lower(), "mass": it}
      for (layer, role), it in np.ndenumerate(mass)
      if mass[:, role].any()
    ]
  if not pooled:
    return {}
  table = pandas.concat(pooled, ignore_index=True)
  first = ["condition", "suite", "task"]
  return {
    "localization": table[first + [it for it in table if it not in first]],
    "attention_mass": pandas.DataFrame(by_role),
  }


def _rows(sums: np.ndarray, settings: Any, *, layers: bool) -> pandas.DataFrame:
  """Takes episodes' sums, and gives a row for each layer or for their mean."""
  names = [*map(str, range(sums.shape[2] - 1)), MEAN]
  if not layers:
    sums, names = sums[:, :, -1:], names[-1:]
  axes = [
    *(recording.PHASES, names, settings["cameras"], patches.RULES),
    *(recording.REGIONS, recording.METRICS),
  ]
  table = pandas.DataFrame(itertools.product(*axes), columns=list(_AXES))
  each = sums.reshape(len(sums), len(table), -1)
  count, total, squares, chance = each.sum(axis=0, dtype=float).T
  with np.errstate(invalid="ignore"):
    mean = total / count
    # Steps of one episode are alike, so the interval is over episodes.
    excess = (total - chance) / count
    low, high = stats.ratio_interval(each[..., 1] - each[..., 3], each[..., 0])
    return table.assign(
      episodes=len(sums),
      samples=count.astype(int),
      mean=mean,
      std=np.sqrt(np.maximum(squares / count - mean**2, 0)),
      chance=chance / count,
      excess=excess,
      excess_low=low,
      excess_high=high,
    )
