"""The grammar of the labels in `--conditions`. It needs no model.

A label is terms joined by `+`. Each kind in `kinds.KINDS` reads its own terms,
such as `gen_no_image` or `target_black`.

A term that acts in layers may end in a place: `@14w3` (three layers around 14),
`@14w1h5` (head 5 of layer 14), `@all` or `@allh0h5`. A place also applies to
earlier terms that have no `@` of their own.
"""

from collections.abc import Collection, Sequence
import re
from typing import NamedTuple

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import kinds
from vlatrace_jax.interventions import knockouts

# How a condition is asked for. A list stands for all of its members at once.
Spec = str | base.Intervention | Sequence[str | base.Intervention]

# What `kinds_in` calls a term that no kind reads.
UNKNOWN = "unknown"

_PLACE = re.compile(
  r"(?=.)(?:all|(?P<center>\d+)(?:w(?P<width>\d+))?)?(?P<heads>(?:h\d+)*)",
  re.ASCII,
)


class Term(NamedTuple):
  """One intervention of a condition.

  Attributes:
    text: How it was written, without its place. Empty for a Python object.
    intervention: What it means, limited to its place.
    is_open: Whether it acts in layers and has no place, so a sweep moves it.
  """

  text: str
  intervention: base.Intervention
  is_open: bool = False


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


def members(spec: Spec) -> list[str | base.Intervention]:
  """Returns the labels and objects that make up a condition."""
  found: list = list(spec) if isinstance(spec, list | tuple) else [spec]
  for member in found:
    if not isinstance(member, str | base.Intervention):
      raise errors.UserError(
        f"{member!r} is not a condition. Give a label such as 'gen_no_image', "
        "an intervention, or a list of them."
      )
  return found or [knockouts.BASELINE]


def read(spec: Spec) -> list[Term]:
  """Returns a condition's terms, and refuses those that do not go together."""
  terms: list[Term] = []
  for member in members(spec):
    terms += (
      _read_label(member) if isinstance(member, str) else [Term("", member)]
    )
  kept: list[Term] = []
  for term in terms:
    if not _repeats(term, kept, spec):
      kept.append(term)
  interventions = [term.intervention for term in kept]
  for intervention in interventions:
    try:
      intervention.check_beside(interventions)
    except errors.UserError as error:
      raise errors.UserError(f"In the condition {spec!r}, {error}") from None
  if sum(base.Need.SECOND_PASS in one.needs for one in interventions) > 1:
    raise errors.UserError(
      f"The condition {spec!r} needs more than one second pass. Give each a "
      "condition of its own."
    )
  return kept


def check(
  specs: Sequence[Spec],
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
) -> None:
  """Refuses whatever is wrong for any model, before one is opened."""
  lists = {"conditions": specs, "windows": windows, "heads": heads}
  for name, values in lists.items():
    if isinstance(values, str | base.Intervention) or not len(values):
      raise errors.UserError(f"{name}={values!r} is not a list of values.")
  for spec in specs:
    read(spec)
  read_widths(windows)
  read_heads(heads)


def refuse_needs(
  specs: Sequence[Spec], missing: Collection[base.Need], verb: str
) -> None:
  """Refuses a condition that needs what a way of running does not have.

  Args:
    specs: The conditions.
    missing: What cannot be had.
    verb: What would be done with them, such as `served`.
  """
  for spec in specs:
    for term in read(spec):
      for need in missing:
        if need in term.intervention.needs:
          raise errors.UserError(
            f"{spec} cannot be {verb}: it needs {need.value}. Leave it out."
          )


def read_widths(windows: Sequence[str | int]) -> list[int | None]:
  """Reads `--windows`. None stands for all layers at once."""
  widths = _read_numbers("window", windows, "an odd number of layers")
  for width in widths:
    if width is not None:
      knockout_lib.check_width(width)
  return widths


def read_heads(heads: Sequence[str | int]) -> list[int | None]:
  """Reads `--heads`. None stands for all heads at once."""
  return _read_numbers("head", heads, "a head's number, counted from 0")


def tidy(label: str) -> str:
  """Returns a label without blanks, but for those inside a user's name."""
  terms = []
  for written in label.split("+"):
    text, at, place = (part.strip() for part in written.partition("@"))
    if not _read_term(text).keeps_blanks:
      text = "".join(text.split())
    terms.append(text + at + place)
  return "+".join(terms)


def open_interventions(spec: Spec) -> list[base.Intervention]:
  """Returns those of a label that a sweep moves over layers and heads."""
  if not isinstance(spec, str):
    return []
  return [term.intervention for term in read(spec) if term.is_open]


# The next two read stored labels, and so refuse nothing: a folder may have been
# made with an intervention that was only ever a Python object.


def kinds_in(label: str) -> set[str]:
  """Returns the kinds of a stored label's terms, other than knockouts."""
  found = set()
  for term in label.split("+"):
    try:
      found.add(_read_term(term.partition("@")[0].strip()).kind)
    except errors.UserError:
      found.add(UNKNOWN)
  return found - {knockouts.AttentionKnockout.kind}


def curve_point(label: str) -> CurvePoint | None:
  """Returns a label's place on a layer curve, unless it ends in no window."""
  series, at, suffix = label.rpartition("@")
  place = _match_place(suffix.strip()) if at else None
  if place is None or place.center is None:
    return None
  if place.heads:
    series += "@all" + "".join(f"h{head}" for head in place.heads)
  return CurvePoint(series, place.center, place.width)


def _read_label(label: str) -> list[Term]:
  terms: list[Term] = []
  place = None
  unused_by = None  # The term whose place no term has taken yet.
  # From the right, since a place applies to the terms before it.
  for written in reversed(label.split("+")):
    text, at, suffix = (part.strip() for part in written.partition("@"))
    if not text:
      raise errors.UserError(
        f"The condition {label!r} lacks a name. Choose from: "
        f"{', '.join(_all_syntax())}."
      )
    intervention = _read_term(text)
    if at:
      if unused_by:
        break
      place, unused_by = _read_place(label, text, suffix), text
    takes_place = intervention.has_layers and text != knockouts.BASELINE
    if takes_place and place is not None:
      intervention, unused_by = intervention.at(place), None
    terms.insert(0, Term(text, intervention, takes_place and place is None))
  if unused_by:
    raise errors.UserError(
      f"In the condition {label!r}, {unused_by} acts in no layer. Put the "
      "place after a knockout."
    )
  return terms


def _read_term(text: str) -> base.Intervention:
  for kind in kinds.KINDS:
    if (intervention := kind.parse(text)) is not None:
      return intervention
  raise errors.unknown("condition", text, _all_syntax())


def _all_syntax() -> list[str]:
  return [form for kind in kinds.KINDS for form in kind.syntax]


def _repeats(term: Term, earlier: Sequence[Term], spec: Spec) -> bool:
  """Returns whether a term is there already, or refuses a second of a kind."""
  if not term.intervention.once_per_condition:
    return False
  for other in earlier:
    if other.intervention.kind != term.intervention.kind:
      continue
    if other.intervention == term.intervention:
      return True
    raise errors.UserError(
      f"The condition {spec!r} has both {other.text or other.intervention} and "
      f"{term.text or term.intervention}. Give each a condition of its own."
    )
  return False


def _read_place(label: str, text: str, suffix: str) -> base.Place:
  if text == knockouts.BASELINE:
    raise errors.UserError(
      f"In the condition {label!r}, the baseline blocks nothing, so it takes "
      "no layers or heads."
    )
  place = _match_place(suffix)
  if place is None:
    raise errors.UserError(
      f"In the condition {label!r}, '@{suffix}' is not a place. Write @14w3 "
      "for three layers around 14, @14w1h5 for head 5 of layer 14, or @all."
    )
  try:
    knockout_lib.check_width(place.width)
  except errors.UserError as error:
    raise errors.UserError(f"In the condition {label!r}: {error}") from None
  return place


def _match_place(suffix: str) -> base.Place | None:
  match = _PLACE.fullmatch(suffix)
  if match is None:
    return None
  return base.Place(
    center=None if match["center"] is None else int(match["center"]),
    width=int(match["width"] or 1),
    heads=tuple(int(head) for head in match["heads"].split("h")[1:]),
  )


def _read_numbers(
  name: str, values: Sequence[str | int], meaning: str
) -> list[int | None]:
  """Reads a list of whole numbers and `all`, which becomes None."""
  numbers = []
  for value in values:
    text = str(value).strip()
    if not re.fullmatch(r"all|\d+", text, re.ASCII):
      raise errors.UserError(f"Unknown {name} {text!r}. Use all or {meaning}.")
    numbers.append(None if text == "all" else int(text))
  return list(dict.fromkeys(numbers))
