"""The labels of `--conditions`, and their sweeps over layers and heads.

A label is terms joined by `+`. A term is a knockout's name with an optional
place: `@14w3` (three layers around 14), `@14w1h5` (head 5 of layer 14), `@all`
or `@allh0h5`. A place also holds for the unplaced terms before it.
"""

from collections.abc import Sequence
import dataclasses
import functools
import itertools
import logging
import operator
import re
from typing import NamedTuple

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib

_PLACE = re.compile(
  r"(?=.)(?:all|(?P<center>\d+)(?:w(?P<width>\d+))?)?(?P<heads>(?:h\d+)*)",
  re.ASCII,
)


class _Place(NamedTuple):
  center: int | None = None
  width: int = 1
  heads: tuple[int, ...] = ()


class CurvePoint(NamedTuple):
  """Where a condition lies in a plot of success against layer.

  Attributes:
    series: The label without its last window.
    center: That window's middle layer.
    width: Its width.
  """

  series: str
  center: int
  width: int


@dataclasses.dataclass(frozen=True)
class Condition:
  """What differs between the episodes of a study.

  Attributes:
    label: Its name in results, valid in `--conditions`.
    knockout: The attention that it removes.
  """

  label: str
  knockout: knockout_lib.Knockout


def parse(label: str, stack: knockout_lib.Stack) -> Condition:
  """Builds the condition that a label names."""
  parts = []
  for name, place in _terms(label):
    center, width, heads = place or _Place()
    try:
      layers = None
      if center is not None:
        layers = knockout_lib.window(center, width, stack.of(name).depth)
      parts.append(
        knockout_lib.named(name, stack, layers=layers, heads=heads or None)
      )
    except errors.UserError as error:
      raise errors.UserError(f"In the condition {label!r}: {error}") from None
  return Condition(
    "".join(label.split()), functools.reduce(operator.or_, parts)
  )


def check(
  labels: Sequence[str],
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
) -> None:
  """Refuses whatever is wrong for any model, before one is opened."""
  for flag, values in [
    ("conditions", labels),
    ("windows", windows),
    ("heads", heads),
  ]:
    if isinstance(values, str) or not len(values):
      raise errors.UserError(f"{flag}={values!r} is not a list of values.")
  for label in labels:
    _terms(label)
  for width in _numbers("window", windows, "an odd number of layers"):
    if width is not None:
      knockout_lib.check_width(width)
  _numbers("head", heads, "a head's number, counted from 0")


def expand(
  labels: Sequence[str],
  stack: knockout_lib.Stack,
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
) -> list[Condition]:
  """Lists the conditions of a sweep, those at all layers first.

  Args:
    labels: Conditions. The baseline, and any that ends in a place, stay as
      they are.
    stack: The model's transformer.
    windows: `all` for every layer at once, and widths to try at each centre.
    heads: `all` for every head at once, and heads to try one at a time.

  Returns:
    Each label once.
  """
  check(labels, windows, heads)
  widths, chosen_heads = _numbers("window", windows), _numbers("head", heads)
  swept = [label for label in labels if _open_names(label)]
  if not swept and (widths, chosen_heads) != ([None], [None]):
    logging.getLogger(__name__).warning(
      "--windows and --heads change nothing here: every condition is the "
      "baseline or names its own layers."
    )
  whole = None in widths and None in chosen_heads
  chosen = [label for label in labels if label not in swept or whole]
  for label in swept:
    # Terms in two transformers share the layers that both have.
    depth = min(stack.of(name).depth for name in _open_names(label))
    for width in sorted(widths, key=lambda width: width or 0):
      spans = [f"{c}w{width}" for c in range(depth)] if width else ["all"]
      for head, span in itertools.product(chosen_heads, spans):
        if width or head is not None:
          chosen.append(f"{label}@{span}{'' if head is None else f'h{head}'}")
  parsed = [parse(label, stack) for label in chosen]
  return list({condition.label: condition for condition in parsed}.values())


def curve_point(label: str) -> CurvePoint | None:
  """Returns a label's place on a layer curve, unless it ends in no window."""
  place = _terms(label)[-1][1]
  if place is None or place.center is None:
    return None
  series = label.rpartition("@")[0]
  if place.heads:
    series += "@all" + "".join(f"h{head}" for head in place.heads)
  return CurvePoint(series, place.center, place.width)


def _open_names(label: str) -> list[str]:
  """Returns the terms that a sweep moves."""
  terms = _terms(label)
  return [name for name, place in terms if not place and name != "baseline"]


def _terms(label: str) -> list[tuple[str, _Place | None]]:
  terms: list[tuple[str, _Place | None]] = []
  place = None
  for term in reversed(label.split("+")):
    name, at, suffix = (part.strip() for part in term.partition("@"))
    if not name:
      raise errors.UserError(
        f"The condition {label!r} lacks a name. Choose from: "
        f"{', '.join(knockout_lib.NAMES)}, QUERY:KEY."
      )
    knockout_lib.check_name(name)
    if at:
      place = _read_place(label, name, suffix)
    terms.insert(0, (name, place))
  return terms


def _read_place(label: str, name: str, suffix: str) -> _Place:
  match = _PLACE.fullmatch(suffix)
  if name == "baseline":
    raise errors.UserError(
      f"In the condition {label!r}, the baseline blocks nothing, so it takes "
      "no layers or heads."
    )
  if match is None:
    raise errors.UserError(
      f"In the condition {label!r}, '@{suffix}' is not a place. Write @14w3 "
      "for three layers around 14, @14w1h5 for head 5 of layer 14, or @all."
    )
  width = int(match["width"] or 1)
  try:
    knockout_lib.check_width(width)
  except errors.UserError as error:
    raise errors.UserError(f"In the condition {label!r}: {error}") from None
  return _Place(
    None if match["center"] is None else int(match["center"]),
    width,
    tuple(int(head) for head in match["heads"].split("h")[1:]),
  )


def _numbers(
  kind: str, values: Sequence[str | int], meaning: str = ""
) -> list[int | None]:
  """Reads a list of whole numbers and `all`, which becomes None."""
  texts = [str(value).strip() for value in values]
  for text in texts:
    if not re.fullmatch(r"all|\d+", text, re.ASCII):
      raise errors.UserError(f"Unknown {kind} {text!r}. Use all or {meaning}.")
  return list(dict.fromkeys(None if t == "all" else int(t) for t in texts))
