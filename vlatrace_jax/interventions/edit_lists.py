"""Reads a user's edits from CSV or JSONL, the authors' format included."""

import dataclasses
import functools
import math
import pathlib
import re

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.system import files
from vlatrace_jax.system import lists

BUILT_IN = pathlib.Path(__file__).with_name("edits.csv")

_COLUMNS: lists.Columns = {
  "id": ("edit_id", "edit"),
  "suite": (),
  "task": ("task_id",),
  "type": ("edit_type", "kind"),
  "base_instruction": (),
  "instruction": ("edited_instruction",),
  "object": ("target_object",),
  "replacement": ("replacement_object", "other"),
  "goal": ("new_goal",),
  "dx": ("dx (m)", "dx(m)", "dx [m]", "dx_m"),
  "dy": ("dy (m)", "dy(m)", "dy [m]", "dy_m"),
  "colour": ("color",),
  "target_attributes": (),
  "metadata": (),
}
_TYPES = ("instruction", *task_lib.CHANGES)
# What the authors' types are when they leave the instruction as it is.
_AUTHORS = {
  "instruction_replace": "instruction",
  "object_replace": "swap",
  "attribute_replace": "recolour",
}
_NEEDS = {
  "move": ("object",),
  "swap": ("object", "replacement"),
  "remove": ("object",),
  "recolour": ("object", "colour"),
}
_ONLY_FOR = {"dx": "move", "dy": "move", "colour": "recolour"}
# Headings such as `dx (cm)`, `delta y` and `dz`.
_LIKE_AN_OFFSET = re.compile(r"(d|δ|delta|offset)?[ _-]?[xyz](?![a-z])", re.I)
_FARTHEST = 1.0  # Metres.


@dataclasses.dataclass(frozen=True)
class Edit:
  """One row. Rows with the same id make one condition.

  Attributes:
    id: Its name, as it was typed.
    suite: Where it applies, if the row says.
    task: A task's number, name or instruction.
    base_instruction: What that task must say, if the row says.
    instruction: The new text, if there is one.
    replace: What the new goal has in place of what, in the user's words.
    goal: The new goal, if it is written out.
    change: What is done to the layout, in the user's words.
    place: Where the row is, for messages.
  """

  id: str
  suite: str
  task: str
  base_instruction: str
  instruction: str
  replace: tuple[str, ...]
  goal: tuple[task_lib.Predicate, ...]
  change: task_lib.Change | None
  place: str = dataclasses.field(compare=False, repr=False)

  def error(self, problem: object) -> errors.UserError:
    """Returns an error that says where this row is."""
    return errors.UserError(f"At {self.place}: {problem}")


def read(file: pathlib.Path) -> list[Edit]:
  """Reads a list, without looking at any scene."""
  return list(_read_once(file, lists.text_of(file)))


# Every condition asks for the list, and its warnings should appear once.
@functools.lru_cache(maxsize=1)
def _read_once(file: pathlib.Path, content: str) -> tuple[Edit, ...]:
  del content  # It is here to make a changed file miss the cache.
  needed = [["id"], ["task", "base_instruction"]]
  places: dict[Edit, str] = {}
  for row in lists.read(file, _COLUMNS, needed):
    edit = _edit(row)
    if edit in places:
      raise row.error(f"it repeats {places[edit]}.")
    places[edit] = row.place
  return tuple(places)


def read_or_built_in(file: files.PathLike | None) -> list[Edit]:
  """Reads the list that a user names, or else the built-in one."""
  return read(BUILT_IN if file is None else files.user_path("--edits", file))


def _edit(row: lists.Row) -> Edit:
  name = row.text("id")
  task = row.number_or_name("task") or row.text("base_instruction").lower()
  if not name or not task:
    raise row.error(f"the {'task' if name else 'id'} is missing. Fill it in.")
  kind, colour = _type(row), _colour(row)
  given = set(row.cells) | ({"colour"} if colour else set())
  for column in _NEEDS.get(kind, ()):
    if column not in given:
      raise row.error(f"an edit of the type {kind} needs the {column}.")
  for column, owner in _ONLY_FOR.items():
    if column in row.cells and kind != owner:
      raise row.error(f"{column} is for the type {owner}, and this is {kind}.")
  pair = (row.text("object"), row.text("replacement"))
  change = None
  if kind == "instruction":
    if pair[1] and not pair[0]:
      raise row.error("it has a replacement, but no object to replace.")
    if not pair[1] and not row.text("instruction"):
      raise row.error("give an instruction, or an object and its replacement.")
  else:
    if pair[1] and kind != "swap":
      raise row.error(f"an edit of the type {kind} takes no replacement.")
    if kind == "move":
      for heading in filter(_LIKE_AN_OFFSET.match, row.others):
        raise row.error(
          f"the column {heading!r} would be left out of the move. Give dx and "
          "dy under those headings, in metres."
        )
    offset = (_metres(row, "dx"), _metres(row, "dy"))
    if kind == "move" and not any(offset):
      raise row.error("a move needs dx or dy, in metres.")
    change = task_lib.Change(kind, *pair, offset, colour.lower())
  goal = re.split(r"[;,&]|\band\b|\)\s*\(", row.text("goal").lower())
  return Edit(
    id=name,
    suite=_suite(row),
    task=task,
    base_instruction=row.text("base_instruction"),
    instruction=row.text("instruction"),
    replace=pair if kind == "instruction" and pair[1] else (),
    goal=tuple(filter(None, map(task_lib.predicate, goal))),
    change=change,
    place=row.place,
  )


def _suite(row: lists.Row) -> str:
  dataset = _nested(row, "metadata", "dataset").lower().replace("-", "_")
  return row.text("suite").lower() or (
    dataset if dataset.startswith("libero_") else ""
  )


def _type(row: lists.Row) -> str:
  kind = row.text("type").lower().replace(" ", "_") or "instruction"
  if kind == "scene_replace":
    raise row.error(
      "scene_replace does not say what changes. Use move, swap, remove or "
      "recolour, in rows that share the id."
    )
  if kind in _AUTHORS:
    same = row.text("instruction") in ("", row.text("base_instruction"))
    return _AUTHORS[kind] if same else "instruction"
  kind = {"recolor": "recolour"}.get(kind, kind)
  if kind not in _TYPES:
    raise row.error(str(errors.unknown("type", kind, [*_TYPES, *_AUTHORS])))
  return kind


def _colour(row: lists.Row) -> str:
  nested = (
    _nested(row, "target_attributes", key) for key in ("color", "colour")
  )
  return row.text("colour") or next(filter(None, nested), "")


def _nested(row: lists.Row, column: str, key: str) -> str:
  cell = row.cells.get(column)
  return str(cell.get(key) or "") if isinstance(cell, dict) else ""


def _metres(row: lists.Row, column: str) -> float:
  try:
    value = float(row.text(column).replace(",", ".").replace("−", "-") or 0)
  except ValueError:
    value = math.nan
  if not abs(value) <= _FARTHEST:
    raise row.error(
      f"{column} is {row.text(column)}. Write metres, such as 0.05, up to "
      f"{_FARTHEST:g}."
    )
  return value
