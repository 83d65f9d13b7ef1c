"""Pools the localization sums of a run's episodes."""

from collections.abc import Mapping, Sequence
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
from vlatrace_jax.storage import store

ALL, MEAN = "all", "mean"

_Arrays = dict[str, np.ndarray]


def tables(run: run_lib.Run) -> dict[str, pandas.DataFrame]:
  """Returns the CSV files on attention, if they have rows."""
  settings = run.manifest.attention
  if not settings:
    return {}
  localization, by_outcome, mass_rows = [], [], []
  for (label, suite), entries in run.cells.items():
    recorded = _read_sums(run, entries)
    if not recorded:
      continue
    cell = {"condition": label, "suite": suite}
    sums = np.stack([arrays["sums"] for arrays in recorded.values()])
    tasks = np.array([key.task for key in recorded])
    pooled = _pool(sums, settings, each_layer=True)
    localization.append(pooled.assign(**cell, task=ALL))
    for task in np.unique(tasks):
      of_task = _pool(sums[tasks == task], settings, each_layer=False)
      localization.append(of_task.assign(**cell, task=str(task)))
    outcomes = np.array([run.record.entries[key].outcome for key in recorded])
    for outcome in np.unique(outcomes):
      alike = _pool(sums[outcomes == outcome], settings, each_layer=False)
      by_outcome.append(alike.assign(**cell, outcome=outcome))
    by_role = _mass_by_role(list(recorded.values()), settings["cameras"])
    mass_rows += [cell | row for row in by_role]
  if not localization:
    return {}
  return {
    "localization": _joined(localization, "task"),
    "localization_by_outcome": _joined(by_outcome, "outcome"),
    "attention_mass": pandas.DataFrame(mass_rows),
  }


def _joined(
  parts: Sequence[pandas.DataFrame], split_by: str
) -> pandas.DataFrame:
  table = pandas.concat(parts, ignore_index=True)
  first = ["condition", "suite", split_by]
  return table[first + [column for column in table if column not in first]]


def _read_sums(
  run: run_lib.Run, entries: Sequence[store.Entry]
) -> dict[store.Key, _Arrays]:
  recorded = {}
  for entry in run_lib.without_errors(entries):
    file = artifacts.attention_file(
      run.record.folder, run.manifest.attention, entry.key, "sums"
    )
    if file.exists():
      recorded[entry.key] = artifacts.read_arrays(file)
  return recorded


def _mass_by_role(
  episodes: Sequence[_Arrays], cameras: Sequence[str]
) -> list[dict[str, Any]]:
  """Returns each layer's mean attention to each role that gets any."""
  names = {role.value: role.name.lower() for role in tokens.Role}
  names.update(zip(tokens.NUMBERED_CAMERAS, cameras, strict=False))
  mass = np.zeros((len(episodes[0]["by_role"]), len(names)))
  for arrays in episodes:  # Those of an earlier release have fewer roles.
    mass[:, : arrays["by_role"].shape[1]] += arrays["by_role"]
  mass /= sum(arrays["replans"] for arrays in episodes)
  return [
    {"layer": layer, "keys": names[role], "mass": value}
    for (layer, role), value in np.ndenumerate(mass)
    if mass[:, role].any()
  ]


def _pool(
  sums: np.ndarray, settings: Mapping[str, Any], *, each_layer: bool
) -> pandas.DataFrame:
  """Pools episodes' sums, for the mean heatmap and perhaps each layer's."""
  layers = [*map(str, range(sums.shape[2] - 1)), MEAN]
  if not each_layer:
    sums, layers = sums[:, :, -1:], layers[-1:]
  axes = {
    "phase": recording.PHASES,
    "layer": layers,
    "camera": settings["cameras"],
    "patch_rule": patches.RULES,
    "region": recording.REGIONS,
    "metric": recording.METRICS,
  }
  table = pandas.DataFrame(itertools.product(*axes.values()), columns=[*axes])
  by_episode = sums.reshape(len(sums), len(table), -1)
  count, total, squares, chance = by_episode.sum(axis=0, dtype=float).T
  counts, totals, _, chances = np.moveaxis(by_episode, -1, 0)
  with np.errstate(invalid="ignore"):
    mean = total / count
    # Steps of one episode are alike, so the interval is over episodes.
    low, high = stats.ratio_interval(totals - chances, counts)
    return table.assign(
      episodes=len(sums),
      samples=count.astype(int),
      mean=mean,
      std=np.sqrt(np.maximum(squares / count - mean**2, 0)),
      chance=chance / count,
      excess=(total - chance) / count,
      excess_low=low,
      excess_high=high,
    )
