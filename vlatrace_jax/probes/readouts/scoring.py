"""Scores read-outs beside their two controls, and tests them against both."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas

from vlatrace_jax import errors
from vlatrace_jax import stats
from vlatrace_jax.probes.readouts import fitting
from vlatrace_jax.probes.readouts import variables as variables_lib

SPLITS = ("episode", "task")
# One is scored, one chooses the penalty, and the rest are fitted.
FEWEST_FOLDS, _FOLDS = 3, 5

Variable = variables_lib.Variable


class Place(NamedTuple):
  """Where one vector for each frame was read."""

  checkpoint: str
  site: str
  role: str
  layer: int


class Scores(NamedTuple):
  """What was found.

  Attributes:
    table: The rows of `read_outs.csv`.
    directions: `[width]`, by the place and the name of a variable's value.
  """

  table: pandas.DataFrame
  directions: dict[tuple[Place, str], np.ndarray]


def check_split(split: str, count: int) -> None:
  """Refuses too few episodes or tasks to hold some out."""
  if count < FEWEST_FOLDS:
    raise errors.UserError(
      f"{errors.option('split')}={split} needs {FEWEST_FOLDS} or more "
      f"{split}s, and there are {count}. Run more."
    )


def units_of(seen: variables_lib.Arrays, split: str) -> np.ndarray:
  """Numbers the episode or the task of each frame."""
  if split == "task":
    return np.unique(seen["task"], return_inverse=True)[1]
  return variables_lib.episodes_of(seen)


def score(
  states: Mapping[Place, np.ndarray],
  variables: Sequence[Variable],
  seen: variables_lib.Arrays,
  *,
  split: str,
  seed: int,
) -> Scores:
  """Reads every variable out of every place.

  Args:
    states: `[frames, width]` for each place.
    variables: What to read.
    seen: Each frame's `task`, `trial` and `step`.
    split: One of `SPLITS`: what is held out whole, and counted by the tests.
    seed: Decides the shuffled labels.

  Returns:
    The scores.
  """
  units = units_of(seen, split)
  check_split(split, units.max() + 1)
  # Variables that have the same frames share the costly part of each fit.
  by_frames = collections.defaultdict(list)
  for variable in variables:
    by_frames[variable.scored.tobytes()].append(variable)
  rows, directions = {}, {}
  for alike in by_frames.values():
    scorer = _Scorer(alike, units, seen["step"], seed)
    for place, variable, row, found in scorer.read(states):
      rows[variable.name, place] = row
      for column, direction in zip(variable.columns, found, strict=True):
        directions[place, column] = direction
  table = pandas.DataFrame(
    {"variable": variable.name, **place._asdict(), **rows[variable.name, place]}
    for variable in variables
    for place in states
  )
  table["p_holm"] = stats.holm(table["p"].tolist())
  table["above_controls"] = table["p_holm"] < stats.ALPHA
  return Scores(table, directions)


class _Scorer:
  """Reads out variables that are scored on the same frames."""

  def __init__(
    self,
    variables: Sequence[Variable],
    units: np.ndarray,
    steps: np.ndarray,
    seed: int,
  ):
    self._variables, self._scored = variables, variables[0].scored
    self._units, steps = units[self._scored], steps[self._scored]
    # Episodes are numbered task by task, so each fold gets some of every task.
    self._folds = self._units % _FOLDS
    self._values = [variable.values[self._scored] for variable in variables]
    order = np.random.default_rng(seed).permutation(len(steps))
    self._shuffled = [values[order] for values in self._values]
    clock = (steps[:, None] == np.unique(steps)).astype(np.float32)
    self._from_time = fitting.fit(clock, self._values, self._folds)

  def read(
    self, states: Mapping[Place, np.ndarray]
  ) -> Iterator[tuple[Place, Variable, dict[str, Any], np.ndarray]]:
    """Yields each read-out's row of the table, and its directions."""
    by_width = collections.defaultdict(list)
    for place, vectors in states.items():
      by_width[vectors.shape[1]].append(place)
    for places in by_width.values():
      fits = fitting.fit(
        np.stack([states[place][self._scored] for place in places]),
        [*self._values, *self._shuffled],
        self._folds,
      )
      for number, variable in enumerate(self._variables):
        real, shuffled = fits[number :: len(self._variables)]
        for index, place in enumerate(places):
          row = self._row(
            number, real.predictions[index], shuffled.predictions[index]
          )
          yield place, variable, row, real.directions[index]

  def _row(
    self, number: int, predicted: np.ndarray, from_shuffled: np.ndarray
  ) -> dict[str, Any]:
    values = self._values[number]

    def squared_errors(predictions: np.ndarray) -> np.ndarray:
      return np.bincount(self._units, ((predictions - values) ** 2).sum(axis=1))

    own = squared_errors(predicted)
    total = squared_errors(fitting.mean_of_other_folds(values, self._folds))
    controls = {
      "shuffled": squared_errors(from_shuffled),
      "time_only": squared_errors(self._from_time[number].predictions),
    }
    low, high = stats.ratio_interval(total - own, total)
    accuracy = np.nan
    if self._variables[number].is_class:
      accuracy = _balanced_accuracy(predicted, values)
    return {
      "frames": len(values),
      "score": 1 - own.sum() / total.sum(),
      "score_low": float(low),
      "score_high": min(float(high), 1.0),
      **{name: 1 - of.sum() / total.sum() for name, of in controls.items()},
      "accuracy": accuracy,
      # It must beat each of them, so the weakest evidence counts.
      "p": max(
        _p_of_gain(of - own, total) for of in [total, *controls.values()]
      ),
    }


def _p_of_gain(gains: np.ndarray, totals: np.ndarray) -> float:
  """Returns the two-sided p of `stats.ratio_interval`, or 1 for no gain."""
  p = float(stats.ratio_p(gains, totals))
  return p if gains.sum() > 0 and np.isfinite(p) else 1.0


def _balanced_accuracy(predicted: np.ndarray, values: np.ndarray) -> float:
  """Returns the mean over classes of the share that is read rightly."""
  if values.shape[1] == 1:
    answers, truth = predicted[:, 0] > 0.5, values[:, 0] > 0.5
  else:
    answers, truth = predicted.argmax(axis=1), values.argmax(axis=1)
  shares = [np.mean(answers[truth == one] == one) for one in np.unique(truth)]
  return float(np.mean(shares))
