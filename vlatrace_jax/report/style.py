"""How figures look. Series differ by marker as well as by colour."""

import textwrap
from typing import Any

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
from matplotlib import ticker
import numpy as np

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "os^Dv"
# The text width of a two-column paper.
MOST_INCHES = 7.0
SETTINGS: Any = {
  "text.parse_math": False,  # A user's `$` is not mathematics.
  "font.size": 8,
  "axes.titlesize": 8.5,
  "axes.spines.top": False,
  "axes.spines.right": False,
  "legend.frameon": False,
  "pdf.fonttype": 42,
  "svg.hashsalt": "vlatrace",
}


def series(number: int) -> dict[str, Any]:
  """Returns the colour and marker of a line."""
  return {
    "color": COLOURS[number % len(COLOURS)],
    "marker": MARKERS[number % len(MARKERS)],
    "markersize": 3.5,
  }


def panels(
  rows: int,
  columns: int,
  *,
  width: float,
  height: float,
  least_width: float = 5.5,
  **shared: Any,
) -> tuple[figure_lib.Figure, np.ndarray]:
  """Returns a figure and its grid of axes, each of at most a size in inches."""
  wanted = max(least_width, columns * width + 0.8)
  size = (min(wanted, MOST_INCHES), rows * height + 0.8)
  figure = figure_lib.Figure(size, layout="constrained")
  return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def wrapped(title: str, inches: float) -> str:
  """Breaks a title into lines that fit a panel."""
  return textwrap.fill(title, int(13 * inches), max_lines=4, placeholder="...")


def layer_axis(axes: axes_lib.Axes, label: str = "layer") -> None:
  """Marks whole numbers along the bottom."""
  axes.set_xlabel(label)
  axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


def legend_below(figure: figure_lib.Figure, columns: int = 3) -> None:
  """Adds one legend for all panels."""
  handles = {
    label: handle
    for axes in figure.axes
    for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
  }
  figure.legend(
    [*handles.values()], [*handles], loc="outside lower center", ncols=columns
  )
