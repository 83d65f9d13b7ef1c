"""Success against the knocked-out layer: the paper's Figures 4 and 14."""

import collections
from collections.abc import Iterable, Mapping, Sequence
import math
from typing import Any, NamedTuple

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.report import page
from vlatrace_jax.report import style

_COLUMNS = 3


class Mark(NamedTuple):
  """Where a point leads, and whether it differs from the baseline."""

  anchor: str
  decided: bool


def draw(
  summary: pandas.DataFrame, suite: str, marks: Mapping[str, Mark]
) -> figure_lib.Figure:
  """Returns a panel for each windowed condition of a suite."""
  rows = {
    row.condition: row for row in summary.itertuples() if row.suite == suite
  }
  series = _series(rows)
  columns = min(_COLUMNS, len(series))
  lines = math.ceil(len(series) / columns)
  figure, grid = style.panels(lines, columns, width=3.4, height=2.7)
  for spare in grid.flat[len(series) :]:
    spare.remove()
  for axes, name in zip(grid.flat, series, strict=False):
    _draw_panel(axes, rows, name, series, marks)
  for axes in grid[:, 0]:
    axes.set_ylabel("success (%)")
  comparable = all(row.comparable for row in rows.values())
  title = (
    suite if comparable else f"{suite} (not comparable with published results)"
  )
  figure.suptitle(title)
  style.legend_below(figure, 2 * columns + 2)
  return figure


def draw_by_task(
  by_task: pandas.DataFrame, suite: str, names: Sequence[str]
) -> figure_lib.Figure:
  """Returns a row of those panels for each task."""
  tasks: dict[int, dict[str, Any]] = collections.defaultdict(dict)
  for row in by_task[by_task["suite"] == suite].itertuples():
    tasks[row.task][row.condition] = row
  series = _series(label for rows in tasks.values() for label in rows)
  figure, grid = style.panels(
    max(len(tasks), 1), max(len(series), 1), width=2.6, height=1.9
  )
  for line, task in zip(grid, sorted(tasks), strict=False):
    for axes, name in zip(line, series, strict=False):
      _draw_panel(axes, tasks[task], name, series, {})
    line[0].set_ylabel(f"{names[task]}\nsuccess (%)")
  for axes in grid[1:].flat:
    axes.set_title("")
  for axes in grid[:-1].flat:
    axes.set_xlabel("")
  style.legend_below(figure, 6)
  return figure


def _series(labels: Iterable[str]) -> dict[str, dict[int, dict[int, str]]]:
  """Returns the windowed labels, by series, width and centre."""
  series: dict = collections.defaultdict(lambda: collections.defaultdict(dict))
  for label in labels:
    if point := labels_lib.curve_point(label):
      series[point.series][point.width][point.center] = label
  return series


def _draw_panel(
  axes: axes_lib.Axes,
  rows: Mapping[str, Any],
  name: str,
  series: Mapping[str, Mapping[int, Mapping[int, str]]],
  marks: Mapping[str, Mark],
) -> None:
  widths = sorted({width for curves in series.values() for width in curves})
  last = max(
    max(curve) for curves in series.values() for curve in curves.values()
  )
  _draw_level(axes, rows.get("baseline"), "baseline", colour="0.3", dashes="--")
  _draw_level(axes, rows.get(name), "all layers", colour="#882255", dashes=":")
  for width, labels in sorted(series[name].items()):
    points = {
      center: rows[label] for center, label in labels.items() if label in rows
    }
    if points:
      _draw_curve(axes, points, width, widths.index(width), marks)
  axes.set(title=name, xlim=(-0.5, last + 0.5), ylim=(-4, 104))
  style.layer_axis(axes, "middle layer")


def _draw_level(
  axes: axes_lib.Axes,
  row: pandas.Series | None,
  label: str,
  colour: str,
  dashes: str,
) -> None:
  if row is not None and row.episodes:
    axes.axhline(100 * row.rate, color=colour, linestyle=dashes, label=label)
    axes.axhspan(
      100 * row.ci_low, 100 * row.ci_high, color=colour, alpha=0.1, lw=0
    )


def _draw_curve(
  axes: axes_lib.Axes,
  points: dict[int, pandas.Series],
  width: int,
  number: int,
  marks: Mapping[str, Mark],
) -> None:
  # A layer that was not run breaks the line instead of being bridged.
  centers = np.arange(min(points), max(points) + 1)
  rate, low, high = values = np.full((3, len(centers)), np.nan)
  for center, row in points.items():
    values[:, center - centers[0]] = row.rate, row.ci_low, row.ci_high
  look: dict[str, Any] = style.series(number) | {"markersize": 5}
  axes.errorbar(
    centers,
    100 * rate,
    100 * np.maximum([rate - low, high - rate], 0),
    **look,
    markerfacecolor="w",
    elinewidth=0.8,
    capsize=2,
    label=f"window of {width}",
  )
  for center, row in points.items():
    if mark := marks.get(row.condition):
      page.link(axes, center, 100 * row.rate, mark.anchor, row.condition)
      if mark.decided:
        axes.plot(center, 100 * row.rate, **look, zorder=3)
