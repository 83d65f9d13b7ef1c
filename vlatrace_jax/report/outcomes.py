"""Each condition's episodes as one bar: its successes, and how it failed."""

import collections
from collections.abc import Sequence
import functools
import math
import textwrap
from typing import Any, NamedTuple

from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
from matplotlib import patches

from vlatrace_jax import failures
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.storage import store


class Look(NamedTuple):
  """How one way of ending is shown.

  Attributes:
    outcome: `success`, `failure` or `error`.
    words: Its name for people.
    colour: Its fill.
    mark: A letter that tells it apart without colour.
    ink: That letter's colour.
  """

  outcome: str
  words: str
  colour: str
  mark: str = ""
  ink: str = "#000"


def _failure(kind: str, colour: str, mark: str, ink: str = "#000") -> Look:
  return Look("failure", failures.KINDS[kind], colour, mark, ink)


LOOKS = {
  "success": Look("success", "succeeded", "#BFDDF0"),
  "finished_part": _failure("finished_part", "#009E73", "P", "#fff"),
  "wrong_place": _failure("wrong_place", "#CC79A7", "W"),
  "never_released": _failure("never_released", "#6A3D9A", "H", "#fff"),
  "dropped": _failure("dropped", "#F0E442", "D"),
  "never_operated": _failure("never_operated", "#8C6D31", "U", "#fff"),
  "never_lifted": _failure("never_lifted", "#E69F00", "L"),
  "wrong_object": _failure("wrong_object", "#C24A00", "O", "#fff"),
  "touched_nothing": _failure("touched_nothing", "#444444", "N", "#fff"),
  failures.UNKNOWN: _failure(failures.UNKNOWN, "#AAAAAA", "?"),
  "error": Look("error", "ended in an error", "#000000", "!", "#fff"),
}

_MOST_BARS = 20
_PANEL_INCHES = 3.5
_BAR_INCHES = 0.36
_LETTERS_PER_LINE = 58
_LEAST_MARKED_PERCENT = 4


class Bar(NamedTuple):
  """Some episodes, none of which ended in an error.

  Attributes:
    title: What they are.
    entries: The episodes.
    interval: That of their rate of success.
    link: The anchor and the title of where the bar leads, if anywhere.
  """

  title: str
  entries: Sequence[store.Entry]
  interval: tuple[float, float]
  link: tuple[str, str] | None = None


def name_of(entry: store.Entry) -> str:
  """Returns an episode's key in `LOOKS`."""
  return entry.failure_kind or entry.outcome


def figures(
  name: str, caption: str, bars_by_suite: dict[str, list[Bar]]
) -> list[page.Figure]:
  """Returns a figure with a panel for each suite, if there is any."""
  caption += " A dot is the rate of success, on its 95% interval."
  if any(bar.link for bars in bars_by_suite.values() for bar in bars):
    caption += " Choose one to see its episodes."
  if any(len(bars) > _MOST_BARS for bars in bars_by_suite.values()):
    caption += (
      f" Each panel has room for its first bar and the {_MOST_BARS - 1} others "
      "with the least success."
    )
  shown = {suite: _fitting(bars) for suite, bars in bars_by_suite.items()}
  parts = [functools.partial(_draw, dict([panel])) for panel in shown.items()]
  draw = functools.partial(_draw, shown)
  return [page.Figure(name, caption, draw, parts=parts)] if shown else []


def _fitting(bars: list[Bar]) -> list[Bar]:
  by_success = sorted(
    range(1, len(bars)), key=lambda row: bars[row].interval[1]
  )
  return [bars[row] for row in [0, *sorted(by_success[: _MOST_BARS - 1])]]


def _draw(bars_by_suite: dict[str, list[Bar]]) -> figure_lib.Figure:
  columns = min(2, len(bars_by_suite))
  lines = math.ceil(len(bars_by_suite) / columns)
  all_bars = [bar for bars in bars_by_suite.values() for bar in bars]
  present = {name_of(entry) for bar in all_bars for entry in bar.entries}
  legend_inches = 0.17 * math.ceil(len(present) / columns)
  tallest = max(sum(map(_room, bars)) for bars in bars_by_suite.values())
  drawn = figure_lib.Figure(
    (
      columns * _PANEL_INCHES,
      lines * (_BAR_INCHES * tallest + 0.75) + legend_inches,
    ),
    layout="constrained",
  )
  grid = drawn.subplots(lines, columns, squeeze=False)
  for spare in grid.flat[len(bars_by_suite) :]:
    spare.remove()
  for axes, (suite, bars) in zip(
    grid.flat, bars_by_suite.items(), strict=False
  ):
    top = 0.0
    for bar in bars:
      top += _room(bar)
      _draw_bar(axes, bar, top - 0.35)
    axes.set(xlim=(0, 100), ylim=(tallest, 0), yticks=[], xlabel="episodes (%)")
    axes.set_title(style.wrapped(suite, _PANEL_INCHES))
    axes.spines["left"].set_visible(False)
  handles = [
    patches.Patch(
      color=look.colour, label=f"{look.mark}: {look.words}".removeprefix(": ")
    )
    for name, look in LOOKS.items()
    if name in present
  ]
  drawn.legend(
    handles=handles, loc="outside lower left", ncols=columns, labelspacing=0.3
  )
  return drawn


def _title_lines(bar: Bar) -> list[str]:
  return textwrap.wrap(
    bar.title, _LETTERS_PER_LINE, max_lines=3, placeholder="..."
  )


def _room(bar: Bar) -> float:
  """Returns a bar's height with its title, in units of a one-line bar's."""
  return 1 + 0.35 * (len(_title_lines(bar)) - 1)


def _draw_bar(axes: axes_lib.Axes, bar: Bar, y: float) -> None:
  title = "\n".join(_title_lines(bar))
  axes.text(0, y - 0.22, title, va="bottom", size=7.5, in_layout=False)
  if not bar.entries:
    return
  counts, left = collections.Counter(map(name_of, bar.entries)), 0.0
  for name, look in LOOKS.items():
    if percent := 100 * counts[name] / len(bar.entries):
      axes.barh(y, percent, 0.4, left, color=look.colour)
      if percent >= _LEAST_MARKED_PERCENT and look.mark:
        middle = left + percent / 2
        axes.text(
          middle,
          y + 0.02,
          look.mark,
          color=look.ink,
          size=6,
          ha="center",
          va="center",
        )
      left += percent
  rate = 100 * sum(map(run_lib.succeeded, bar.entries)) / len(bar.entries)
  # Below the bar, where it hides no letter.
  look_of_interval: dict[str, Any] = {
    "color": style.COLOURS[0],
    "clip_on": False,
  }
  axes.plot(
    [100 * end for end in bar.interval],
    [y + 0.24] * 2,
    lw=1,
    **look_of_interval,
  )
  axes.plot(rate, y + 0.24, "o", markersize=4, **look_of_interval)
  if bar.link:
    page.link(axes, rate, y + 0.24, *bar.link)
