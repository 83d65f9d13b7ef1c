"""The grammar of the labels in `--conditions`. It needs no model.

A label is terms joined by `+`. Each kind in `kinds.KINDS` reads its own terms,
such as `gen_no_image` or `target_black`.

A term that acts in layers may end in a place: `@14w3` (three layers around 14),
`@14w1h5` (head 5 of layer 14), `@2-5`, `@0_3`, `@all` or `@allh0h5`. A place
also applies to earlier terms that have no place of their own.

A term may also have times, such as `@after_grasp`, which apply to it alone.
"""

from collections.abc import Collection, Sequence
import re
from typing import NamedTuple

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import kinds
from vlatrace_jax.interventions import knockouts
from vlatrace_jax.interventions import notation
from vlatrace_jax.interventions import timing as timing_lib

# How a condition is asked for. A list stands for all of its members at once.
Spec = str | base.Intervention | Sequence[str | base.Intervention]

# What `kinds_in` calls a term that no kind reads.
UNKNOWN = "unknown"
# And what it calls a knockout that has a time, or a list of layers.
LIMITED_KNOCKOUT = "limited_knockout"

_PLACE = re.compile(
  r"(?=.)(?:all|(?P<center>\d+)(?:w(?P<width>\d+))?"
  rf"|(?P<listed>{notation.NUMBERS}))?(?P<heads>(?:h\d+)*)",
  re.ASCII,
)


class Term(NamedTuple):
  """One intervention of a condition.

  Attributes:
    text: How it was written, without its place. Empty for a Python object.
    intervention: What it means, limited to its place.
    is_open: Whether it acts in layers and has no place, so a sweep moves it.
    timing: When it acts.
  """

  text: str
  intervention: base.Intervention
  is_open: bool = False
  timing: timing_lib.Timing = timing_lib.ALWAYS

  @property
  def needs(self) -> frozenset[base.Need]:
    """All that it requires, with its timing and its donor."""
    needs = self.intervention.needs | needs_of_timing(self.timing)
    if donor := self.intervention.donor:
      for term in read(donor.condition):
        needs |= term.needs
    return needs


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
  kept: list[Term] = []
  for term in _terms(spec):
    if not _repeats(term, kept, spec):
      kept.append(term)
  interventions = [term.intervention for term in kept]
  for term in kept:
    try:
      term.intervention.check_beside(interventions)
      _check_timing(term)
      _check_donor(term)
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
  read_windows(windows)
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
        if need in term.needs:
          raise errors.UserError(
            f"{spec} cannot be {verb}: it needs {need.value}. Leave it out."
          )


def needs_of_timing(timing: timing_lib.Timing) -> frozenset[base.Need]:
  """Returns what must be known to tell whether a time has come."""
  asked = {
    base.Need.EPISODE_STEP: timing.steps,
    base.Need.GRASPS: timing.grasped,
  }
  return frozenset(need for need in asked if asked[need] is not None)


class Windows(NamedTuple):
  """Windows of one width, with so many layers from one middle to the next."""

  width: int
  stride: int = 1

  def centers(self, depth: int) -> list[int]:
    """Returns their middle layers, with the last if none would reach it."""
    centers = list(range(0, depth, self.stride))
    reaches_last = centers[-1] + self.width // 2 >= depth - 1
    return centers if reaches_last else [*centers, depth - 1]


def read_windows(windows: Sequence[str | int]) -> list[Windows | None]:
  """Reads `--windows`. None stands for all layers at once."""
  found: list[Windows | None] = []
  for value in windows:
    text = str(value).strip()
    if text == "all":
      found.append(None)
    elif match := re.fullmatch(r"(\d+)(?:s([1-9]\d*))?", text, re.ASCII):
      knockout_lib.check_width(int(match[1]))
      found.append(Windows(int(match[1]), stride=int(match[2] or 1)))
    else:
      raise errors.UserError(
        f"Unknown window {text!r}. Use all or an odd number of layers, with "
        "any stride after an s: 3s2 is three layers around every second one."
      )
  return list(dict.fromkeys(found))


def read_heads(heads: Sequence[str | int]) -> list[int | None]:
  """Reads `--heads`. None stands for all heads at once."""
  numbers = []
  for value in heads:
    text = str(value).strip()
    if not re.fullmatch(r"all|\d+", text, re.ASCII):
      raise errors.UserError(
        f"Unknown head {text!r}. Use all or a head's number, counted from 0."
      )
    numbers.append(None if text == "all" else int(text))
  return list(dict.fromkeys(numbers))


def tidy(label: str) -> str:
  """Returns a label without blanks, but for those inside a user's name."""
  terms = []
  for written in notation.split(label, "+"):
    text, *suffixes = (part.strip() for part in notation.split(written, "@"))
    if not _read_term(text).keeps_blanks:
      text = "".join(text.split())
    terms.append("@".join([text, *suffixes]))
  return "+".join(terms)


def open_interventions(spec: Spec) -> list[base.Intervention]:
  """Returns those that a sweep moves over layers and heads."""
  return [term.intervention for term in _terms(spec) if term.is_open]


def moved(spec: Spec, place: str) -> Spec:
  """Returns a condition whose open terms act at what would follow `@`."""
  found = _match_place(place)
  assert found is not None

  def move(member: str | base.Intervention) -> str | base.Intervention:
    if not open_interventions(member):
      return member
    return f"{member}@{place}" if isinstance(member, str) else member.at(found)

  if isinstance(spec, str):
    return move(spec)
  return [move(member) for member in members(spec)]


# The next two read stored labels, and so refuse nothing: a folder may have been
# made with an intervention that was only ever a Python object.


def kinds_in(label: str) -> set[str]:
  """Returns the kinds of a stored label's terms, other than plain knockouts."""
  found = set()
  for term in notation.split(label, "+"):
    text, *suffixes = (part.strip() for part in notation.split(term, "@"))
    try:
      kind = _read_term(text).kind
      places = list(map(_match_place, suffixes))
    except errors.UserError:
      kind, places = UNKNOWN, []
    if kind == knockouts.AttentionKnockout.kind and any(
      place is None or place.listed for place in places
    ):
      kind = LIMITED_KNOCKOUT
    found.add(kind)
  return found - {knockouts.AttentionKnockout.kind}


def curve_point(label: str) -> CurvePoint | None:
  """Returns a label's place on a layer curve, unless it ends in no window."""
  *earlier, last = notation.split(label, "+")
  text, *suffixes = notation.split(last, "@")
  for suffix in suffixes:
    place = _match_place(suffix.strip())
    if place is not None and place.center is not None:
      times = [other for other in suffixes if other != suffix]
      series = "+".join([*earlier, "@".join([text, *times])])
      series += base.Place(heads=place.heads).suffix
      return CurvePoint(series, place.center, place.width)
  return None


def _terms(spec: Spec) -> list[Term]:
  """Returns the terms of a condition, or of a part of one."""
  terms: list[Term] = []
  for member in members(spec):
    if isinstance(member, str):
      terms += _read_label(member)
    else:
      terms.append(Term("", member, member.is_open, member.timing))
  return terms


def _read_label(label: str) -> list[Term]:
  terms: list[Term] = []
  place = None
  unused_by = None  # The term whose place no term has taken yet.
  # From the right, since a place applies to the terms before it.
  for written in reversed(notation.split(label, "+")):
    text, *suffixes = (part.strip() for part in notation.split(written, "@"))
    if not text:
      raise errors.UserError(
        f"The condition {label!r} lacks a name. Choose from: "
        f"{', '.join(_all_syntax())}."
      )
    intervention = _read_term(text)
    own_place, timing = _read_suffixes(label, text, suffixes)
    if own_place is not None:
      if unused_by:
        break
      place, unused_by = own_place, text
    takes_place = intervention.has_layers and text != knockouts.BASELINE
    if takes_place and place is not None:
      intervention, unused_by = intervention.at(place), None
    is_open = takes_place and place is None
    terms.insert(0, Term(text, intervention, is_open, timing))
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
    if (other.intervention, other.timing) == (term.intervention, term.timing):
      return True
    raise errors.UserError(
      f"The condition {spec!r} has both {other.text or other.intervention} and "
      f"{term.text or term.intervention}. Give each a condition of its own."
    )
  return False


def _check_timing(term: Term) -> None:
  """Refuses a time that an intervention has no way to keep."""
  intervention, timing = term.intervention, term.timing
  name = term.text or intervention.kind
  if timing != timing_lib.ALWAYS and intervention.overrides("on_task"):
    raise errors.UserError(
      f"{name} changes the whole episode's task. Leave out {timing.suffix}."
    )
  outside = ("on_instruction", "on_frame", "second_pass")
  if timing.denoising_steps and any(map(intervention.overrides, outside)):
    raise errors.UserError(
      f"{name} does not act inside the network, so it cannot be limited to "
      "denoising steps. Patch an `action` site from it at those steps instead."
    )


def _check_donor(term: Term) -> None:
  donor = term.intervention.donor
  for inner in read(donor.condition) if donor else ():
    if inner.intervention.donor or base.Need.SECOND_PASS in inner.needs:
      raise errors.UserError(
        f"the donor has {inner.text or inner.intervention.kind}, which needs a "
        "further pass. Choose a donor without it."
      )


def _read_suffixes(
  label: str, text: str, suffixes: Sequence[str]
) -> tuple[base.Place | None, timing_lib.Timing]:
  """Reads what follows each `@` of a term: one place at most, and times."""
  if suffixes and text == knockouts.BASELINE:
    raise errors.UserError(
      f"In the condition {label!r}, the baseline blocks nothing, so it takes "
      "no layers, heads or times."
    )
  place, timing = None, timing_lib.ALWAYS
  for suffix in suffixes:
    if timed := timing_lib.read(suffix, timing):
      timing = timed
    elif place is None:
      place = _read_place(label, suffix)
    else:
      raise errors.UserError(
        f"In the condition {label!r}, '@{suffix}' follows a place and is not a "
        f"time. Write one place, and times as {timing_lib.SYNTAX}."
      )
  return place, timing


def _read_place(label: str, suffix: str) -> base.Place:
  place = _match_place(suffix)
  if place is None:
    raise errors.UserError(
      f"In the condition {label!r}, '@{suffix}' is not a place. Write @14w3 "
      "for three layers around 14, @14w1h5 for head 5 of layer 14, @2-5 or "
      f"@all. A time is {timing_lib.SYNTAX}."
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
    listed=notation.read_numbers(match["listed"]) if match["listed"] else (),
  )
