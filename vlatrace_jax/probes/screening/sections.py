"""A screen's part of a report. Nothing in it is a success rate."""

import collections
from collections.abc import Mapping
import functools
import math
from typing import Any

from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax import policy
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import style

_NOTE = (
  "These results are open-loop: how far a condition moves the actions on the "
  "baseline's observations. They are no success rates. A policy may recover "
  "from a large change, and fail from a small one."
)

_TOP_ROWS = 15
_COLUMNS = 3


def content(
  ranking: pandas.DataFrame, manifest: Mapping[str, Any]
) -> page.Content:
  """Returns the report on a finished screen."""
  rows = _lay_out(ranking)
  blocks: list[page.Block] = []
  if ranking["condition"].map(labels_lib.curve_point).notna().any():
    caption = "The open-loop change against the window's middle layer."
    draw = functools.partial(_draw_curves, ranking)
    blocks.append(page.Figure("screen", caption, draw))
  blocks += [
    page.Table(
      "ranking_top",
      "The root mean square change of the normalized actions, with its 95% "
      "interval over episodes. The gradient's is a first-order estimate.",
      rows[: 1 + _TOP_ROWS],
    ),
    page.Table("ranking", "The whole ranking", rows, folded=True),
  ]
  _, label, change, *_ = rows[1]
  finding = (
    f"Open-loop, {label} moves the actions most of {len(ranking)} conditions, "
    f"by {change}."
  )
  sections = [
    page.Section("Open-loop screening", blocks, findings=[finding]),
    page.Section(
      "How it was made", [provenance.settings_table("made", manifest)]
    ),
  ]
  return page.Content(sections, [_NOTE, *policy.notes_in(manifest["origins"])])


def _lay_out(ranking: pandas.DataFrame) -> list[list[str]]:
  # After the rank and label, each method has a value and its interval's ends.
  methods = list(ranking.columns[2::3])

  def cell(row: Mapping[Any, Any], method: str) -> str:
    value, low, high = row[method], row[f"{method}_low"], row[f"{method}_high"]
    if math.isnan(value):  # Only a knockout has a gradient.
      return ""
    interval = "" if math.isnan(low) else f" [{low:.4f}, {high:.4f}]"
    return f"{value:.4f}{interval}"

  headings = [method.replace("_", " ") for method in methods]
  return [["rank", "condition", *headings]] + [
    [
      str(row["rank"]),
      row["condition"],
      *(cell(row, method) for method in methods),
    ]
    for row in ranking.to_dict("records")
  ]


def _draw_curves(ranking: pandas.DataFrame) -> figure_lib.Figure:
  by_name: dict = collections.defaultdict(lambda: collections.defaultdict(dict))
  for label, value in ranking.iloc[:, 1:3].itertuples(index=False):
    if point := labels_lib.curve_point(label):
      name, _, heads = point.series.partition("@allh")
      by_name[name][point.width, heads][point.center] = value
  columns = min(_COLUMNS, len(by_name))
  figure, grid = style.panels(
    math.ceil(len(by_name) / columns), columns, width=3.6, height=2.7
  )
  for spare in grid.flat[len(by_name) :]:
    spare.remove()
  widths = sorted({width for curves in by_name.values() for width, _ in curves})
  for axes, (name, curves) in zip(
    grid.flat, sorted(by_name.items()), strict=False
  ):
    for (width, heads), points in sorted(curves.items()):
      look = style.series(widths.index(width)) | {"label": f"window of {width}"}
      if heads:
        look = {"color": "0.65", "lw": 0.7, "label": "one head", "zorder": 1}
      axes.plot(*zip(*sorted(points.items()), strict=True), **look)
    axes.set(title=name, ylabel="open-loop action change", ylim=(0, None))
    style.layer_axis(axes, "middle layer")
  style.legend_below(figure, 4)
  return figure
