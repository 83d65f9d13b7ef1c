"""Success against the knocked-out layer: the paper's Figure 4."""

import collections
from collections.abc import Mapping
import math
from typing import Any, NamedTuple

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax import conditions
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
  rows = {r.condition: r for r in summary.itertuples() if r.suite == suite}
  series: dict = collections.defaultdict(lambda: collections.defaultdict(dict))
  for label, row in rows.items():
    if point := conditions.curve_point(label):
      series[point.series][point.width][point.center] = row
  widths = sorted({width for curves in series.values() for width in curves})
  last = max(max(c) for curves in series.values() for c in curves.values())
  columns = min(_COLUMNS, len(series))
  lines = math.ceil(len(series) / columns)
  figure, grid = style.panels(lines, columns, 3.4, 2.7)
  for spare in grid.flat[len(series) :]:
    spare.remove()
  for axes, (name, curves) in zip(grid.flat, series.items(), strict=False):
    _draw_level(axes, rows.get("baseline"), "baseline", "0.3", "--")
    _draw_level(axes, rows.get(name), "all layers", "#882255", ":")
    for width, points in sorted(curves.items()):
      _draw_curve(axes, points, width, widths.index(width), marks)
    axes.set(title=name, xlim=(-0.5, last + 0.5), ylim=(-4, 104))
    style.layer_axis(axes, "middle layer")
  for axes in grid[:, 0]:
    axes.set_ylabel("success (%)")
  comparable = all(row.comparable for row in rows.values())
  title = (
    suite if comparable else f"{suite} (not comparable with published results)"
  )
  figure.suptitle(title)
  style.legend_below(figure, 2 * columns + 2)
  return figure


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
