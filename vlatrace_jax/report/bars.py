"""Rates with intervals, as columns of a table and as points in a figure."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import figure as figure_lib
import numpy as np

from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.report import wording

# Of the columns that hold a rate and the ends of its interval.
_SUFFIXES = ("", "_low", "_high")


def rate(
  name: str, outcomes: Sequence[bool], *, is_sequential: bool
) -> dict[str, float]:
  """Returns the columns `NAME`, `NAME_low` and `NAME_high`."""
  values = run_lib.rate_with_interval(
    sum(outcomes), len(outcomes), is_sequential=is_sequential
  )
  columns = [name + suffix for suffix in _SUFFIXES]
  return dict(zip(columns, values, strict=True))


def text(row: Mapping[Any, Any], name: str) -> str:
  """Returns a rate and its interval as a table's cell."""
  return wording.percent(*(row[name + suffix] for suffix in _SUFFIXES))


def figure(
  names: Sequence[str],
  rows: Sequence[Mapping[Any, Any]],
  panels: Mapping[str, Mapping[str, str]],
) -> figure_lib.Figure:
  """Draws a line for each row, given each panel's columns with their titles."""
  drawn, (grid,) = style.panels(
    1,
    len(panels),
    width=7.5 / len(panels),
    height=0.36 * len(rows) + 0.3,
    sharey=True,
  )
  heights = np.arange(len(rows))
  for axes, (title, columns) in zip(grid, panels.items(), strict=True):
    for number, (name, label) in enumerate(columns.items()):
      value, low, high = (
        100 * np.array([row[name + suffix] for row in rows])
        for suffix in _SUFFIXES
      )
      axes.errorbar(
        value,
        heights + 0.24 * (number - (len(columns) - 1) / 2),
        xerr=np.maximum([value - low, high - value], 0),
        **style.series(number) | {"markersize": 5},
        linestyle="none",
        elinewidth=0.8,
        label=label,
      )
    axes.set(
      xlim=(-3, 103), ylim=(len(rows) - 0.5, -0.5), xlabel=f"{title} (%)"
    )
    axes.set_yticks(heights, names)
    axes.hlines(heights[1:] - 0.5, -3, 103, color="0.9", linewidth=0.6)
  style.legend_below(drawn)
  return drawn
