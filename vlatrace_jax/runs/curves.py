"""Success against the knocked-out layer: the paper's Figure 4."""

import collections
import math

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
from matplotlib import ticker
import numpy as np
import pandas

from vlatrace_jax import conditions

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^Dv"
_COLUMNS = 3


def draw(summary: pandas.DataFrame, suite: str) -> figure_lib.Figure | None:
  """Returns a panel for each windowed condition of a suite, if there is one."""
  rows = {r.condition: r for r in summary.itertuples() if r.suite == suite}
  series: dict = collections.defaultdict(lambda: collections.defaultdict(dict))
  for label, row in rows.items():
    if point := conditions.curve_point(label):
      series[point.series][point.width][point.center] = row
  if not series:
    return None
  widths = sorted({width for curves in series.values() for width in curves})
  last = max(max(c) for curves in series.values() for c in curves.values())
  columns = min(_COLUMNS, len(series))
  lines = math.ceil(len(series) / columns)
  size = (max(6.0, 3.6 * columns), 2.7 * lines + 0.8)
  figure = figure_lib.Figure(size)
  figure.set_layout_engine("constrained", h_pad=0.1)
  legend: dict = {}
  for number, (name, curves) in enumerate(series.items(), start=1):
    axes = figure.add_subplot(lines, columns, number)
    _draw_level(axes, rows.get("baseline"), "baseline", "0.3", "--")
    _draw_level(axes, rows.get(name), "all layers", "#882255", ":")
    for width, points in sorted(curves.items()):
      _draw_curve(axes, points, width, widths.index(width))
    axes.set_title(name, fontsize=10, parse_math=False)
    axes.set(xlim=(-0.5, last + 0.5), ylim=(-4, 104), xlabel="centre layer")
    if (number - 1) % columns == 0:
      axes.set_ylabel("success (%)")
    axes.xaxis.set_major_locator(
      ticker.MaxNLocator(integer=True, min_n_ticks=1)
    )
    axes.spines[["top", "right"]].set_visible(False)
    legend |= {
      b: a for a, b in zip(*axes.get_legend_handles_labels(), strict=True)
    }
  comparable = all(row.comparable for row in rows.values())
  title = (
    suite if comparable else f"{suite} (not comparable with published results)"
  )
  figure.suptitle(title, parse_math=False)
  figure.legend(
    list(legend.values()),
    list(legend),
    loc="outside lower center",
    ncols=2 * columns,
    frameon=False,
  )
  return figure


def _draw_level(
  axes: axes_lib.Axes,
  row: pandas.Series | None,
  label: str,
  colour: str,
  style: str,
) -> None:
  if row is not None and row.episodes:
    axes.axhline(100 * row.rate, color=colour, linestyle=style, label=label)
    axes.axhspan(
      100 * row.ci_low, 100 * row.ci_high, color=colour, alpha=0.1, lw=0
    )


def _draw_curve(
  axes: axes_lib.Axes, points: dict[int, pandas.Series], width: int, style: int
) -> None:
  # A layer that was not run breaks the line instead of being bridged.
  centers = np.arange(min(points), max(points) + 1)
  rate, low, high = values = np.full((3, len(centers)), np.nan)
  for center, row in points.items():
    values[:, center - centers[0]] = row.rate, row.ci_low, row.ci_high
  axes.errorbar(
    centers,
    100 * rate,
    100 * np.maximum([rate - low, high - rate], 0),
    color=_COLOURS[style % len(_COLOURS)],
    marker=_MARKERS[style % len(_MARKERS)],
    markersize=4,
    elinewidth=0.8,
    capsize=2,
    label=f"window of {width}",
  )
