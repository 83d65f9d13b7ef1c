"""Numbers as a report's tables and sentences give them."""

from collections.abc import Iterable, Sequence
import math
from typing import Any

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


def count(number: int, noun: str) -> str:
  """Returns `1 layer` or `3 layers`."""
  return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
  """Returns `a, b and c`."""
  return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def capitalized(text: str) -> str:
  """Raises the first letter, and leaves the others as they are."""
  return text[:1].upper() + text[1:]


def uncapitalized(text: str) -> str:
  """Lowers the first letter, likewise."""
  return text[:1].lower() + text[1:]


def span(numbers: Iterable[int]) -> str:
  """Returns numbers as `0 to 3, 5`."""
  return notation.spell(numbers)
