"""The paper's Figures 2 and 3, the layer map, and drift during training.

Each shows the paper's estimator beside the debiased one, and their floors.
"""

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
from matplotlib import ticker
import numpy as np
import pandas

from vlatrace_jax.report import style

_TITLES = {"cka": "CKA", "debiased": "debiased CKA"}


def cross_modal(table: pandas.DataFrame) -> figure_lib.Figure:
  """Draws vision against text by layer, in a row for each sample set."""
  table = table[table["plotted"]]
  sets, labels = table["samples"].unique(), list(table["checkpoint"].unique())
  figure, grid = style.panels(len(sets), 2, width=3.8, height=2.7)
  for row, name in zip(grid, sets, strict=True):
    rows = table[table["samples"] == name]
    for axes, column in zip(row, _TITLES, strict=True):
      for label, curve in rows.groupby("checkpoint", sort=False):
        _curve(axes, curve, "layer", column, str(label), labels.index(label))
      _finish(axes, rows, column, f"{name}: {_TITLES[column]}", "layer")
  style.legend_below(figure)
  return figure


def steps(table: pandas.DataFrame) -> figure_lib.Figure:
  """Draws one set's drift by training step, from the anchor and the last."""
  kinds, views = table["against"].unique(), list(table["view"].unique())
  figure, grid = style.panels(len(kinds), 2, width=3.8, height=2.7, sharex=True)
  for row, kind in zip(grid, kinds, strict=True):
    rows = table[table["against"] == kind]
    other = rows["reference"].iloc[0] if kind == "anchor" else "the step before"
    for axes, column in zip(row, _TITLES, strict=True):
      for view, curve in rows.groupby("view", sort=False):
        _curve(axes, curve, "step", column, str(view), views.index(view))
      title = f"{_TITLES[column]}, with {other}"
      _finish(axes, rows, column, title, "training step")
  style.legend_below(figure)
  return figure


def drift(table: pandas.DataFrame) -> figure_lib.Figure:
  """Draws one set's mean CKA for each pair of checkpoints and view."""
  pairs, views = _pairs(table), list(table["view"].unique())
  figure, (row,) = style.panels(
    1, 2, width=4, height=0.3 + 0.62 * len(pairs), sharey=True
  )
  for axes, column in zip(row, _TITLES, strict=True):
    values = np.full((len(pairs), len(views)), np.nan)
    for cell in table.to_dict("records"):
      y = pairs.index((cell["first"], cell["second"]))
      x = views.index(cell["view"])
      value = values[y, x] = cell[column]
      text = f"{_number(value)}\nfloor {_number(cell[f'{column}_floor'])}"
      shade = "white" if value < 0.55 else "black"
      axes.text(x, y, text, ha="center", va="center", color=shade)
    image = axes.imshow(values, "cividis", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(views)), views)
    axes.set_yticks(
      range(len(pairs)), [f"{first} and\n{second}" for first, second in pairs]
    )
    axes.set_title(_TITLES[column])
  figure.colorbar(image, ax=row, label="1 is no drift")
  return figure


def layer_map(table: pandas.DataFrame) -> figure_lib.Figure:
  """Draws every layer against every other, for each pair and view of a set."""
  pairs, views = _pairs(table), list(table["view"].unique())
  figure, grid = style.panels(
    len(pairs), 2 * len(views), width=1.75, height=1.35
  )
  for (first, second, view), cells in table.groupby(
    ["first", "second", "view"]
  ):
    row = grid[pairs.index((first, second))]
    wide = cells.pivot(index="first_layer", columns="second_layer")
    for place, column in enumerate(_TITLES):
      axes, values = row[2 * views.index(view) + place], wide[column]
      image = axes.pcolormesh(
        values.columns,
        values.index,
        values,
        cmap="cividis",
        vmin=0,
        vmax=1,
        rasterized=True,
      )
      chance = cells[cells[column] <= cells[f"{column}_floor"]]
      dot = min(4, 45 / len(values))
      axes.plot(
        chance["second_layer"],
        chance["first_layer"],
        "o",
        color="white",
        markeredgecolor="black",
        markeredgewidth=dot / 8,
        markersize=dot,
      )
      axes.set(xlabel=second, title=f"{view}{', debiased' * place}")
      for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    row[0].set_ylabel(first)
  figure.colorbar(image, ax=grid, label="CKA; a dot is at or below the floor")
  return figure


def _pairs(table: pandas.DataFrame) -> list[tuple[str, str]]:
  return list(dict.fromkeys(zip(table["first"], table["second"], strict=True)))


def _number(value: float) -> str:
  return "none" if np.isnan(value) else f"{value:.2f}"


def _curve(
  axes: axes_lib.Axes,
  rows: pandas.DataFrame,
  across: str,
  column: str,
  label: str,
  number: int,
) -> None:
  look, x = style.series(number), rows[across]
  # A leading underscore would hide a label from the legend.
  axes.plot(x, rows[column], label=f" {label}", **look)
  axes.plot(x, rows[f"{column}_floor"], "--", lw=1, mfc="white", **look)
  ends = rows[f"{column}_low"], rows[f"{column}_high"]
  axes.fill_between(x, *ends, color=look["color"], alpha=0.13, lw=0)


def _finish(
  axes: axes_lib.Axes,
  rows: pandas.DataFrame,
  column: str,
  title: str,
  across: str,
) -> None:
  axes.plot([], "--", color="0.3", lw=1, label="floor, from permuted groups")
  for level in rows[f"{column}_noise"].unique():
    axes.axhline(level, color="0.3", ls=":", label="unrelated noise")
  lowest = np.nanmin([0, *rows[column]])
  axes.set(title=title, xlabel=across, ylim=(lowest - 0.05, 1.03))
  axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
