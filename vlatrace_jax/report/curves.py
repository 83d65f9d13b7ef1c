"""Success against the layer at which a condition acts."""

import collections
from collections.abc import Iterable, Mapping, Sequence
import math
from typing import Any, NamedTuple

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import phrases
from vlatrace_jax.report import page
from vlatrace_jax.report import style
from vlatrace_jax.report import wording

_COLUMNS = 3
_FEW_LAYERS = 12


class Mark(NamedTuple):
  """Where a point leads, and whether it differs from the baseline."""

  anchor: str
  decided: bool


def draw(
  summary: pandas.DataFrame,
  suite: str,
  marks: Mapping[str, Mark],
  only: str | None = None,
) -> figure_lib.Figure:
  """Returns a panel for each windowed condition of a suite, or for one."""
  rows = {
    row.condition: row for row in summary.itertuples() if row.suite == suite
  }
  series = _series(rows)
  names = [name for name in series if only in (None, name)]
  columns = min(_COLUMNS, len(names))
  lines = math.ceil(len(names) / columns)
  figure, grid = style.panels(
    lines, columns, width=2.7, height=2.3, least_width=0
  )
  for spare in grid.flat[len(names) :]:
    spare.remove()
  for axes, name in zip(grid.flat, names, strict=False):
    _draw_panel(axes, rows, name, series, marks)
    title = wording.capitalized(phrases.of(name) or "")
    inches = figure.get_figwidth() / columns - 0.4
    axes.set_title(
      "\n".join(style.wrapped(text, inches) for text in (title, name) if text)
    )
  for axes in grid[:, 0]:
    axes.set_ylabel("success (%)")
  comparable = all(row.comparable for row in rows.values())
  remark = "" if comparable else "\n(not comparable with published results)"
  figure.suptitle(suite + remark, size=8.5)
  style.legend_below(figure, 2 * columns)
  return figure


def series_names(labels: Iterable[str]) -> list[str]:
  """Returns the conditions that some windowed labels make curves of."""
  return list(_series(labels))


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
      number = widths.index(width)
      # Side by side, so that no point hides another.
      shift = 0.5 * (number - (len(widths) - 1) / 2) / len(widths)
      _draw_curve(axes, points, width, number, shift, marks)
  axes.set(title=name, xlim=(-0.5, last + 0.5), ylim=(-4, 104))
  style.layer_axis(axes, "the window's middle layer")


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
  shift: float,
  marks: Mapping[str, Mark],
) -> None:
  # A layer that was not run breaks the line instead of being bridged.
  centers = np.arange(min(points), max(points) + 1)
  rate, low, high = values = np.full((3, len(centers)), np.nan)
  for center, row in points.items():
    values[:, center - centers[0]] = row.rate, row.ci_low, row.ci_high
  look: dict[str, Any] = style.series(number) | {
    "markersize": 5 if len(centers) <= _FEW_LAYERS else 3
  }
  axes.errorbar(
    centers + shift,
    100 * rate,
    100 * np.maximum([rate - low, high - rate], 0),
    **look,
    markerfacecolor="w",
    elinewidth=0.8,
    capsize=2 * (len(centers) <= _FEW_LAYERS),
    label=f"window of {width}",
  )
  for center, row in points.items():
    if mark := marks.get(row.condition):
      page.link(
        axes, center + shift, 100 * row.rate, mark.anchor, row.condition
      )
      if mark.decided:
        axes.plot(center + shift, 100 * row.rate, **look, zorder=3)
