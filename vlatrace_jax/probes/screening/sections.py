"""A screen's part of a report. Nothing in it is a success rate."""

import collections
import functools
import math
import pathlib

from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes.screening import folder
from vlatrace_jax.report import page
from vlatrace_jax.report import style
from vlatrace_jax.system import host

NOTE = (
  "These results are open-loop: how far a condition moves the actions on the "
  "baseline's observations. They are no success rates. A policy may recover "
  "from a large change, and fail from a small one."
)

_SHOWN, _COLUMNS = 15, 3


def stored(path: pathlib.Path) -> tuple[list[page.Section], list[str]]:
  """Returns the sections and notes of a screen's folder, finished or not."""
  manifest = folder.open_screen(path).manifest
  if not (path / folder.RANKING).exists():
    return [], [f"The screen in {path.name} has not finished."]
  ranking = pandas.read_csv(path / folder.RANKING)
  every = rows(ranking)
  blocks: list[page.Block] = [
    page.Table(
      "ranking_top",
      "The root mean square change of the normalized actions, with its 95% "
      "interval over episodes. The gradient's is a first-order estimate.",
      every[: 1 + _SHOWN],
    ),
    page.Table("ranking", "The whole ranking", every, folded=True),
  ]
  if ranking["condition"].map(labels_lib.curve_point).notna().any():
    caption = "The open-loop change against the window's middle layer."
    draw = functools.partial(_curves, ranking)
    blocks.insert(0, page.Figure("screen", caption, draw))
  finding = (
    f"Open-loop, {every[1][1]} moves the actions most of {len(ranking)} "
    f"conditions, by {every[1][2]}."
  )
  made = {f"{name} from": it for name, it in manifest["origins"].items()}
  made |= manifest["settings"] | {
    "packages": host.describe(manifest["versions"])
  }
  return [
    page.Section("Open-loop screening", blocks, [finding]),
    page.Section(
      "How it was made", [page.facts("made", "The settings.", made)]
    ),
  ], [NOTE]


def rows(ranking: pandas.DataFrame) -> list[list[str]]:
  """Lays a ranking out."""
  names = list(ranking.columns[2::3])

  def cell(value: float, low: float, high: float) -> str:
    if math.isnan(value):  # Only a knockout has a gradient.
      return ""
    return f"{value:.4f}" + f" [{low:.4f}, {high:.4f}]" * (not math.isnan(low))

  return [["rank", "condition", *(it.replace("_", " ") for it in names)]] + [
    [str(rank), label]
    + [cell(*values[i : i + 3]) for i in range(0, len(values), 3)]
    for rank, label, *values in ranking.itertuples(index=False)
  ]


def _curves(ranking: pandas.DataFrame) -> figure_lib.Figure:
  by_name: dict = collections.defaultdict(lambda: collections.defaultdict(dict))
  for label, value in ranking.iloc[:, 1:3].itertuples(index=False):
    if point := labels_lib.curve_point(label):
      name, _, heads = point.series.partition("@allh")
      by_name[name][point.width, heads][point.center] = value
  columns = min(_COLUMNS, len(by_name))
  figure, grid = style.panels(
    math.ceil(len(by_name) / columns), columns, 3.6, 2.7
  )
  for spare in grid.flat[len(by_name) :]:
    spare.remove()
  widths = sorted({width for it in by_name.values() for width, _ in it})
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
