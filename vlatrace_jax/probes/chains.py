"""CALVIN's chains: how far each condition gets, and in which subtasks."""

import collections
from collections.abc import Mapping, Sequence
import math

import numpy as np
import pandas

from vlatrace_jax import stats
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.storage import store

SUITE = "calvin"
TABLE_NAMES = ("chains", "subtasks")

_LENGTHS = range(1, 6)
_SUBTASK_COLUMNS = "condition subtask attempts successes rate ci_low ci_high"


def tables(run: run_lib.Run) -> dict[str, pandas.DataFrame]:
  """Returns `chains.csv` and `subtasks.csv`, if they have rows."""
  chains, subtasks = [], []
  for (label, suite), entries in run.cells.items():
    if suite != SUITE or not (episodes := run_lib.without_errors(entries)):
      continue
    lengths = np.array([_length(entry) for entry in episodes])
    drops = [
      _length(before) - _length(after)
      for before, after in run.pairs(label, suite)
    ]
    chains.append(
      {
        "condition": label,
        "chains": len(episodes),
        **{f"at_least_{n}": (lengths >= n).mean() for n in _LENGTHS},
        **_mean("length", lengths.tolist(), least=0),
        **_mean("drop", drops if label != run_lib.BASELINE else [], least=-5),
      }
    )
    outcomes_by_subtask = collections.defaultdict(list)
    for entry, length in zip(episodes, lengths, strict=True):
      chain = entry.start.split()
      if len(chain) == len(_LENGTHS):  # Not every client sends its subtasks.
        for place, name in enumerate(chain[: length + 1]):
          outcomes_by_subtask[name].append(place < length)
    for name, outcomes in sorted(outcomes_by_subtask.items()):
      attempts, successes = len(outcomes), sum(outcomes)
      # CALVIN is only ever served, and a served sweep never stops early.
      rate = run_lib.rate_with_interval(
        successes, attempts, is_sequential=False
      )
      subtasks.append((label, name, attempts, successes, *rate))
  if not chains:
    return {}
  return {
    "chains": pandas.DataFrame(chains),
    "subtasks": pandas.DataFrame(subtasks, columns=_SUBTASK_COLUMNS.split()),
  }


def sections(found: Mapping[str, pandas.DataFrame]) -> list[page.Section]:
  """Returns the section, if there are chains."""
  if "chains" not in found:
    return []
  headings = [f"{n} or more" for n in _LENGTHS[:-1]] + ["all 5"]
  rows = [["condition", "chains", *headings, "mean length", "drop"]]
  rows += [
    [
      row["condition"],
      str(row["chains"]),
      *(wording.percent(row[f"at_least_{n}"]) for n in _LENGTHS),
      *(_with_ends(row, name) for name in ("length", "drop")),
    ]
    for _, row in found["chains"].iterrows()
  ]
  table = found["subtasks"]
  counts = {
    (row.condition, row.subtask): f"{row.successes}/{row.attempts}"
    for row in table.itertuples()
  }
  names = sorted(set(table["subtask"]))
  by_subtask = [["condition", *names]] + [
    [label, *(counts.get((label, name), "") for name in names)]
    for label in found["chains"]["condition"]
  ]
  blocks: list[page.Block] = [
    "Elsewhere in this report, a chain succeeds only if all five of its "
    "subtasks do.",
    page.Table(
      "chains",
      "Subtasks finished in a row. The mean and its paired drop from the "
      "baseline have Student's 95% intervals, uncorrected.",
      rows,
    ),
    page.Table(
      "subtasks",
      "Successes and attempts of each subtask. Conditions that "
      "get further attempt more, so these are not paired.",
      by_subtask,
      folded=True,
    ),
  ]
  blocks = blocks if names else blocks[:-1]
  return [page.Section("CALVIN's chains", blocks, stage=page.PATHWAYS)]


def _length(entry: store.Entry) -> int:
  return len(entry.reached or ())


def _mean(name: str, values: Sequence[int], least: int) -> dict[str, float]:
  mean, ends = math.nan, [math.nan] * 2
  if len(values):
    mean = float(np.mean(values))
  if len(set(values)) > 1:  # Equal values would give an interval of no width.
    interval = stats.ratio_interval(np.array(values), np.ones(len(values)))
    ends = np.clip(interval, least, _LENGTHS[-1]).tolist()
  return {name: mean, f"{name}_low": ends[0], f"{name}_high": ends[1]}


def _with_ends(row: pandas.Series, name: str) -> str:
  mean, low, high = (row[name + end] for end in ("", "_low", "_high"))
  ends = "" if math.isnan(low) else f" [{low:.2f}, {high:.2f}]"
  return "" if math.isnan(mean) else f"{mean:.2f}{ends}"
