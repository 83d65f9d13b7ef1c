"""The labels of `--conditions`, and their sweeps over layers and heads.

A label is terms joined by `+`. A term is a knockout's name with an optional
place: `@14w3` (three layers around 14), `@14w1h5` (head 5 of layer 14), `@all`
or `@allh0h5`. A place also holds for the unplaced terms before it.

A term may also be a visual mask such as `target_black`, `edit=ID`,
`guidance=1.5`, `guidance_va=1.5`, `vision_only` or `language_only`. Those act
in no layer.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import hashlib
import itertools
import logging
import operator
import re
from typing import NamedTuple

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax.interventions import masking

_PLACE = re.compile(
  r"(?=.)(?:all|(?P<center>\d+)(?:w(?P<width>\d+))?)?(?P<heads>(?:h\d+)*)",
  re.ASCII,
)

_CONTROLS = ("vision_only", "language_only")
_ALL_NAMES = (
  *(*knockout_lib.NAMES, "QUERY:KEY", *masking.NAMES, *_CONTROLS),
  *("edit=ID", "guidance=WEIGHT", "guidance_va=WEIGHT"),
)
_WITH_VALUES = {
  "edit": (r"[\w.-]+", "an edit's id"),
  "guidance": (r"-?\d{1,3}(\.\d*)?|-?\.\d+", "a weight such as 1.5"),
}


class Guidance(NamedTuple):
  """Counterfactual Action Guidance (Fang et al., 2026).

  Attributes:
    weight: 1 is the plain policy, and 0 the branch without language.
    second: Whether that branch is a checkpoint of its own.
  """

  weight: float
  second: bool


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
    mask: One of `masking.NAMES`, if it hides a region.
    edit: The id of its edit, if it has one.
    guidance: Its guidance, if it has any.
    language: Whether the policy is given the instruction.
  """

  label: str
  knockout: knockout_lib.Knockout
  mask: str | None = None
  edit: str | None = None
  guidance: Guidance | None = None
  language: bool = True

  def digest(self, edits: Mapping[str, str], guide: str = "") -> str:
    """Returns a name that conditions with the same effect share.

    Args:
      edits: A digest of each edit, by its id.
      guide: A digest of the second checkpoint.
    """
    guidance = self.guidance and (
      self.guidance.weight,
      guide if self.guidance.second else "",
    )
    edit = self.edit and edits[self.edit]
    parts = (self.mask, edit, guidance, not self.language)
    if not any(parts):
      return self.knockout.digest()
    text = f"{self.knockout.digest()} {parts!r}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def parse(label: str, stack: knockout_lib.Stack) -> Condition:
  """Builds the condition that a label names."""
  others = probes(label)
  parts = [knockout_lib.none(stack)]
  if "language_only" in others:
    parts.append(knockout_lib.blind(stack))
  for name, place in _terms(label):
    if _kind(name):
      continue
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
  guidance = None
  if "guidance" in others:
    name, _, weight = others["guidance"].partition("=")
    guidance = Guidance(float(weight) + 0.0, name == "guidance_va")
  return Condition(
    "".join(label.split()),
    functools.reduce(operator.or_, parts),
    mask=others.get("mask"),
    edit=others.get("edit", "").partition("=")[2] or None,
    guidance=guidance,
    language="vision_only" not in others,
  )


def probes(label: str) -> dict[str, str]:
  """Returns a label's terms that are no knockouts, by their kind."""
  found: dict[str, str] = {}
  for name, _ in _terms(label):
    if (kind := _kind(name)) and found.setdefault(kind, name) != name:
      raise errors.UserError(
        f"The condition {label!r} has both {found[kind]} and {name}. Give each "
        "a condition of its own."
      )
  if found.keys() >= {"guidance", "vision_only"}:
    raise errors.UserError(
      f"In the condition {label!r}, guidance has no instruction to follow. "
      "Leave out vision_only."
    )
  return found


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
    probes(label)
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
  swept = [label for label in labels if open_names(label)]
  if not swept and (widths, chosen_heads) != ([None], [None]):
    logging.getLogger(__name__).warning(
      "--windows and --heads change nothing here: every condition is the "
      "baseline, has no knockout, or names its own layers."
    )
  whole = None in widths and None in chosen_heads
  chosen = [label for label in labels if label not in swept or whole]
  for label in swept:
    # Terms in two transformers share the layers that both have.
    depth = min(stack.of(name).depth for name in open_names(label))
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


def open_names(label: str) -> list[str]:
  """Returns the terms that a sweep moves."""
  terms = _terms(label)
  return [name for name, place in terms if not place and _has_layers(name)]


def _has_layers(name: str) -> bool:
  return name != "baseline" and not _kind(name)


def _kind(name: str) -> str | None:
  """Returns what a term is, unless it is a knockout."""
  if name in masking.NAMES:
    return "mask"
  if name in _CONTROLS:
    return name
  word, _, value = name.partition("=")
  kind = "guidance" if word == "guidance_va" else word
  if kind not in _WITH_VALUES:
    return None
  pattern, meaning = _WITH_VALUES[kind]
  if not re.fullmatch(pattern, value):
    raise errors.UserError(f"In {name!r}, {word}= needs {meaning} after it.")
  return kind


def _terms(label: str) -> list[tuple[str, _Place | None]]:
  terms: list[tuple[str, _Place | None]] = []
  place, unused = None, ""
  for term in reversed(label.split("+")):
    name, at, suffix = (part.strip() for part in term.partition("@"))
    if not name:
      raise errors.UserError(
        f"The condition {label!r} lacks a name. Choose from: "
        f"{', '.join(knockout_lib.NAMES)}, QUERY:KEY."
      )
    if ":" in name:
      knockout_lib.check_name(name)
    elif name not in knockout_lib.NAMES and not _kind(name):
      raise errors.unknown("condition", name, _ALL_NAMES)
    if at:
      if unused:
        break
      place, unused = _read_place(label, name, suffix), name
    unused = "" if _has_layers(name) else unused
    terms.insert(0, (name, place))
  if unused:
    raise errors.UserError(
      f"In the condition {label!r}, {unused} acts in no layer. Put the place "
      "after a knockout."
    )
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
