"""The diagram of how images and words reach the actions."""

import functools
import math
import textwrap
from typing import Any, NamedTuple

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib

from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style

_Point = tuple[float, float]
_NODES = {"Images": (0.19, 0.86), "Words": (0.19, 0.14), "Actions": (0.87, 0.5)}
_CAPTION = (
  "How images and words reach the actions. Each number is the change in "
  "success, in points, when that pathway is cut at every layer, with its 95% "
  "interval. A solid arrow is a clear effect, and is as thick as that is "
  "large. A dashed one is not. Choose an arrow to see its episodes."
)


class _Pathway(NamedTuple):
  """An arrow.

  Attributes:
    labels: The conditions that cut it, and nothing else.
    start: Its tail.
    end: Its head.
    text_at: Where its figures stand.
    align: Which side of them is there.
    is_two_way: Whether its tail has a head too.
  """

  labels: tuple[str, ...]
  start: _Point
  end: _Point
  text_at: _Point
  align: str
  is_two_way: bool = False


_TO_ACTIONS = (
  _Pathway(
    ("gen_no_image", "action:image"),
    (0.31, 0.82),
    (0.76, 0.57),
    (0.56, 0.86),
    "left",
  ),
  _Pathway(
    ("gen_no_text", "action:text"),
    (0.31, 0.18),
    (0.76, 0.43),
    (0.56, 0.14),
    "left",
  ),
)
_ONE_WAY = (
  _Pathway(
    ("text:image", "prefill_no_image"),
    (0.16, 0.78),
    (0.16, 0.22),
    (0.13, 0.5),
    "right",
  ),
  _Pathway(("image:text",), (0.22, 0.22), (0.22, 0.78), (0.25, 0.5), "left"),
)
_BOTH_WAYS = _Pathway(
  ("prefill", "prefill_no_vl"),
  (0.19, 0.78),
  (0.19, 0.22),
  (0.24, 0.5),
  "left",
  is_two_way=True,
)
# In these, `prefill` cuts only the words' view of the images.
_ONE_WAY_FAMILIES = ("openvla", "openvla_oft")


def diagram(run: run_lib.Run) -> page.Figure | None:
  """Returns the diagram, if a run has cut any of its pathways."""
  suites = [
    suite
    for suite in run.manifest.suites
    if any(row for _, row in _arrows(run, suite))
  ]
  if not suites:
    return None
  draw = functools.partial(_draw, run)
  parts = [functools.partial(draw, [suite]) for suite in suites]
  return page.Figure(
    "pathways", _CAPTION, functools.partial(draw, suites), parts=parts
  )


def _arrows(run: run_lib.Run, suite: str) -> list[tuple[_Pathway, Any]]:
  """Returns each pathway with its row of `paired.csv`, or None."""

  def measured(pathway: _Pathway) -> tuple[_Pathway, Any]:
    rows = (run.drops.get((label, suite)) for label in pathway.labels)
    return pathway, next(filter(None, rows), None)

  downwards = _ONE_WAY[0]
  if run.manifest.settings.get("family") in _ONE_WAY_FAMILIES:
    between = [
      measured(downwards._replace(labels=("prefill", *downwards.labels)))
    ]
  else:
    between = list(map(measured, _ONE_WAY))
    both = measured(_BOTH_WAYS)
    has_both = all(row for _, row in between)
    if not has_both and (both[1] or not any(row for _, row in between)):
      between = [both]
  return [*map(measured, _TO_ACTIONS), *between]


def _draw(run: run_lib.Run, suites: list[str]) -> figure_lib.Figure:
  columns = min(2, len(suites))
  lines = math.ceil(len(suites) / columns)
  figure = figure_lib.Figure((3.5 * columns, 2.2 * lines), layout="constrained")
  grid = figure.subplots(lines, columns, squeeze=False)
  for axes in grid.flat:
    axes.set(xlim=(-0.1, 1), ylim=(0, 1))
    axes.set_axis_off()
  for axes, suite in zip(grid.flat, suites, strict=False):
    axes.set_title(style.wrapped(suite, 3.5))
    for name, place in _NODES.items():
      box = {"boxstyle": "round,pad=0.4", "fc": "#EEF3F7", "ec": "0.3"}
      axes.text(*place, name, ha="center", va="center", size=9.5, bbox=box)
    for pathway, row in _arrows(run, suite):
      _draw_arrow(axes, run, pathway, row)
  return figure


def _draw_arrow(
  axes: axes_lib.Axes, run: run_lib.Run, pathway: _Pathway, row: Any
) -> None:
  text, colour = "not\nmeasured", "0.45"
  look: dict[str, Any] = {"linestyle": ":", "linewidth": 1}
  if row:
    drop, low, high = (
      -100 * value for value in (row.drop, row.drop_high, row.drop_low)
    )
    text = f"{drop:+z.0f}\n[{low:+z.0f}, {high:+z.0f}]".replace("+0", "0")
    look["linestyle"] = "--"
    if row.decided:
      colour = style.COLOURS[1 if row.drop > 0 else 2]
      look = {"linewidth": 1 + 6 * abs(row.drop), "joinstyle": "miter"}
    layers = findings.layers_that_matter(run, row.condition, row.suite)
    if layers and pathway in _TO_ACTIONS:
      where = f"layer{'s' * (not layers.isdigit())} {layers}"
      text = text.replace("\n", " ") + "\n"
      text += textwrap.fill(
        f"most at {where}", 24, max_lines=2, placeholder="..."
      )
    x, y = (
      (a + b) / 2 for a, b in zip(pathway.start, pathway.end, strict=True)
    )
    anchor = comparisons.anchor(run, row.condition, row.suite)
    page.link(axes, x, y, anchor, f"The pathway that {row.condition} cuts")
  heads = "<|-|>" if pathway.is_two_way else "-|>"
  arrow = {"arrowstyle": heads, "color": colour, **look}
  axes.annotate("", pathway.end, pathway.start, arrowprops=arrow)
  axes.text(
    *pathway.text_at,
    text,
    ha=pathway.align,
    va="center",
    size=8,
    in_layout=False,
  )
