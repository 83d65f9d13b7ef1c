"""The report on linear read-outs, made from their table alone."""

from collections.abc import Mapping
import functools
import math
from typing import Any

from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import style

_READING = (
  "A score is the share of a variable's variance that a linear read-out "
  "explains in {split}s that it was not fitted on: 1 is exact, and 0 is as "
  "good as guessing the mean. One control is fitted on shuffled labels, and "
  "the other knows only the time step. A read-out is above its controls if it "
  "beats both and the mean, after correcting for all read-outs."
)
_NOTE = (
  "That a variable can be read does not show that the policy uses it. To test "
  "that, steer with a vector from directions/."
)
_COLUMNS = 3
_LOWEST_SHOWN = -0.25


def content(
  table: pandas.DataFrame, manifest: Mapping[str, Any]
) -> page.Content:
  """Returns the report on a finished folder."""
  best = table.loc[
    table.sort_values(["above_controls", "score"], kind="stable")
    .drop_duplicates(["variable", "checkpoint"], keep="last")
    .index.sort_values()
  ]
  blocks: list[page.Block] = [
    _READING.format(split=manifest["split"]),
    page.Table(
      "best_read_outs",
      "Each variable's best read-out, with its 95% interval and its controls.",
      _lay_out(best),
    ),
  ]
  checkpoints = list(table["checkpoint"].unique())
  for number, checkpoint in enumerate(checkpoints):
    blocks.append(
      page.Figure(
        f"read_outs_{number}",
        f"{checkpoint}: the score at each layer. A filled point is above its "
        f"controls, and scores below {_LOWEST_SHOWN} are drawn there.",
        functools.partial(_draw, table[table["checkpoint"] == checkpoint]),
      )
    )
  blocks.append(
    page.Table("all_read_outs", "Every read-out", _lay_out(table), folded=True)
  )
  blocks.append(provenance.settings_table("read_outs_made", manifest))
  own = best[best["checkpoint"] == checkpoints[0]]
  section = page.Section("Linear read-outs", blocks, findings=_findings(own))
  return page.Content([section], notes=[*manifest["notes"], _NOTE])


def _findings(best: pandas.DataFrame) -> list[str]:
  findings = [
    f"{row.variable} is read best from the {row.role} tokens at {row.site}, "
    f"layer {row.layer}: a score of {row.score:.2f}, against "
    f"{row.shuffled:z.2f} with shuffled labels and {row.time_only:z.2f} from "
    "time alone."
    for row in best[best["above_controls"]].itertuples()
  ]
  if others := best["variable"][~best["above_controls"]].tolist():
    findings.append(
      f"No read-out of {' or '.join(others)} is clearly above its controls."
    )
  return findings


def _lay_out(table: pandas.DataFrame) -> list[list[str]]:
  rows: Any = table.to_dict("records")
  headings = ["variable", "checkpoint", "site", "role", "layer"]
  return [[*headings, "score", "shuffled", "time only", "above controls"]] + [
    [
      *(str(row[heading]) for heading in headings),
      "{score:z.2f} [{score_low:z.2f}, {score_high:z.2f}]".format_map(row),
      f"{row['shuffled']:z.2f}",
      f"{row['time_only']:z.2f}",
      "yes" if row["above_controls"] else "no",
    ]
    for row in rows
  ]


def _draw(table: pandas.DataFrame) -> figure_lib.Figure:
  numbers = ["score", "score_low", "score_high", "shuffled", "time_only"]
  table = table.assign(**table[numbers].clip(lower=_LOWEST_SHOWN))
  by_variable = list(table.groupby("variable", sort=False))
  columns = min(_COLUMNS, len(by_variable))
  figure, grid = style.panels(
    math.ceil(len(by_variable) / columns), columns, width=3.0, height=2.4
  )
  for spare in grid.flat[len(by_variable) :]:
    spare.remove()
  for axes, (variable, rows) in zip(grid.flat, by_variable, strict=False):
    curves = rows.groupby(["site", "role"], sort=False)
    for number, ((site, role), curve) in enumerate(curves):
      look, layers = style.series(number), curve["layer"]
      axes.plot(
        layers, curve["score"], mfc="white", label=f"{site}, {role}", **look
      )
      above = curve[curve["above_controls"]]
      axes.plot(above["layer"], above["score"], ls="", **look)
      ends = curve["score_low"], curve["score_high"]
      axes.fill_between(layers, *ends, color=look["color"], alpha=0.13, lw=0)
    highest = rows.groupby("layer")[["shuffled", "time_only"]].max()
    axes.plot(highest["shuffled"], ":", color="0.3", label="shuffled labels")
    axes.plot(highest["time_only"], "--", color="0.3", label="time step alone")
    axes.set(title=variable, ylim=(_LOWEST_SHOWN - 0.03, 1.03))
    style.layer_axis(axes)
  for axes in grid[:, 0]:
    axes.set_ylabel("held-out score")
  style.legend_below(figure)
  return figure
