"""Numbers as a report's tables and sentences give them."""

from collections.abc import Iterable, Sequence
import math
from typing import Any

from vlatrace_jax import stats
from vlatrace_jax.interventions import notation


def percent(value: float, low: float = math.nan, high: float = math.nan) -> str:
  """Returns a share as a percentage, with any interval."""
  if math.isnan(value):
    return "none"
  ends = "" if math.isnan(low) else f" [{100 * low:.1f}, {100 * high:.1f}]"
  return f"{100 * value:.1f}%{ends}"


def drop(row: Any) -> str:
  """Returns a row of `paired.csv` as a cell."""
  low, high = 100 * row.drop_low, 100 * row.drop_high
  verdict = "" if row.decided else ", undecided"
  if not row.decided and getattr(row, "negligible", False):
    verdict = ", negligible"
  return f"{100 * row.drop:.1f} [{low:.1f}, {high:.1f}]{verdict}"


def effect(row: Any) -> str:
  """Says what a condition did, as in `lowers success on ... by 20 points`."""
  low, high = sorted(abs(100 * end) for end in (row.drop_low, row.drop_high))
  if row.decided:
    return (
      f"{'lowers' if row.drop > 0 else 'raises'} success on {row.suite} by "
      f"{abs(100 * row.drop):.0f} points (95% interval {low:.0f} to {high:.0f})"
    )
  if row.negligible:
    return (
      f"costs under {100 * row.margin:g} points on {row.suite} (95% interval "
      f"{100 * row.drop_low:.0f} to {100 * row.drop_high:.0f})"
    )
  text = (
    f"is undecided on {row.suite}: a drop of {100 * row.drop:.0f} points (95% "
    f"interval {100 * row.drop_low:.0f} to {100 * row.drop_high:.0f}"
    f"{', before correcting for the others' if row.p < stats.ALPHA else ''})"
  )
  if not math.isnan(row.trials_needed):
    text += f", which about {row.trials_needed:.0f} trials a task would resolve"
  return text


def strongest(rows: Iterable[Any]) -> Any:
  """Returns the largest decided change, or else the largest."""
  return max(rows, key=lambda row: (row.decided, abs(row.drop)))


def overall(rows: Sequence[Any], what: str) -> list[str]:
  """Sums up some rows of `paired.csv` in a finding, if there are any."""
  if not rows:
    return []
  decided = sum(row.decided for row in rows)
  top = strongest(rows)
  if len(rows) == 1:
    return [f"{what}: {top.condition} {effect(top)}."]
  count = f"{decided} of {len(rows)} comparisons show"
  if not decided:
    count = f"the data cannot decide whether any of {len(rows)} comparisons has"
  return [
    f"{what}: {count} an effect. The largest, {top.condition}, {effect(top)}."
  ]


def span(numbers: Iterable[int]) -> str:
  """Returns numbers as `0 to 3, 5`."""
  ranges = notation.ranges_of(numbers)
  return ", ".join(" to ".join(map(str, ends)) for ends in ranges)
