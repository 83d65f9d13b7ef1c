"""The figures of a study on a dataset."""

import collections
from collections.abc import Mapping, Sequence
import math
from typing import Any

from matplotlib import cm
from matplotlib import colors
from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.report import overlays as overlays_lib
from vlatrace_jax.report import style

_MOVED = "movement (standard deviations)"
_COLUMNS = 3


def effects(table: pandas.DataFrame) -> figure_lib.Figure:
  """Draws each condition's movement and change in error, with intervals."""
  figure, (grid,) = style.panels(
    1, 2, width=3.4, height=0.28 * len(table), sharey=True
  )
  names = {"moved": _MOVED, "error_change": "change in error"}
  for axes, (column, name) in zip(grid, names.items(), strict=True):
    value = table[column].to_numpy()
    spread = [value - table[f"{column}_low"], table[f"{column}_high"] - value]
    axes.axvline(0, color="0.7", linewidth=0.8)
    axes.errorbar(
      value,
      np.arange(len(table)),
      xerr=np.maximum(spread, 0),
      **style.series(0) | {"markersize": 5},
      linestyle="none",
      elinewidth=0.8,
    )
    axes.set(xlabel=name, ylim=(len(table) - 0.5, -0.5))
    axes.set_yticks(np.arange(len(table)), table["title"])
  return figure


def layers(table: pandas.DataFrame) -> figure_lib.Figure:
  """Draws the movement against the knocked-out layer, for each knockout."""
  curves: dict[str, dict] = collections.defaultdict(dict)
  for label, row in table.iterrows():
    point = labels_lib.curve_point(str(label))
    assert point is not None
    curves[point.series].setdefault(point.width, {})[point.center] = row
  columns = min(_COLUMNS, len(curves))
  figure, grid = style.panels(
    math.ceil(len(curves) / columns),
    columns,
    width=2.6,
    height=2.4,
    sharey=True,
  )
  for spare in grid.flat[len(curves) :]:
    spare.remove()
  widths = sorted({width for by_width in curves.values() for width in by_width})
  for axes, (series, by_width) in zip(grid.flat, curves.items(), strict=False):
    for width, points in sorted(by_width.items()):
      rows = pandas.DataFrame(points).T.sort_index()
      band = rows[["moved", "moved_low", "moved_high"]].to_numpy(float).T
      _line(axes, rows.index, band, widths.index(width), f"window of {width}")
    axes.set_title(series)
    style.layer_axis(axes, "middle layer")
  for axes in grid[:, 0]:
    axes.set(ylabel=_MOVED, ylim=(0, None))
  style.legend_below(figure)
  return figure


def shares(names: Sequence[str], bands: np.ndarray) -> figure_lib.Figure:
  """Draws shares of attention, given `[value or ends, layers, names]`."""
  figure, ((axes,),) = style.panels(1, 1, width=5.0, height=2.6)
  for number, name in enumerate(names):
    band = 100 * bands[:, :, number]
    _line(axes, np.arange(band.shape[1]), band, number, name)
  axes.set(ylabel="share of attention (%)", ylim=(0, None))
  style.layer_axis(axes)
  style.legend_below(figure, 4)
  return figure


def overlays(
  images: Mapping[str, np.ndarray],
  maps: np.ndarray,
  edges: Sequence[np.ndarray] | np.ndarray,
  titles: Sequence[str],
  quantity: str,
) -> figure_lib.Figure:
  """Draws each image above a copy that is tinted by a map, all on one scale.

  Args:
    images: Each camera's, `[frames, height, width, 3]`.
    maps: `[frames, cameras, cells]`.
    edges: For each camera, the lines between the cells.
    titles: One for each frame.
    quantity: What the maps hold.
  """
  figure, grid = style.panels(
    len(images), 2 * len(titles), width=1.35, height=1.15
  )
  most = float(np.nan_to_num(maps).max()) or 1.0
  for camera, (name, frames) in enumerate(images.items()):
    for frame, image in enumerate(frames):
      plain, tinted = grid[camera, 2 * frame : 2 * frame + 2]
      heat = np.nan_to_num(maps[frame, camera]) / most
      plain.imshow(image)
      tinted.imshow(overlays_lib.overlay(image, heat, edges[camera]))
      if not camera:
        plain.set_title(titles[frame], loc="left", fontsize="small")
    grid[camera, 0].set_ylabel(name)
  for axes in grid.flat:
    axes.set(xticks=[], yticks=[], frame_on=False)
  scale = cm.ScalarMappable(colors.Normalize(0, most), overlays_lib.COLOUR_MAP)
  figure.colorbar(
    scale, ax=grid, location="bottom", shrink=0.4, aspect=30, label=quantity
  )
  return figure


def _line(axes: Any, x: Any, band: np.ndarray, number: int, name: str) -> None:
  value, low, high = band
  look = style.series(number)
  axes.plot(x, value, **look, label=name)
  axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)
