"""Reads LIBERO's task files, which are written in BDDL."""

from collections.abc import Mapping
import dataclasses
import pathlib
import re
from typing import Any

from vlatrace_jax import errors

Predicate = tuple[str, ...]
Rectangle = tuple[float, float, float, float]


@dataclasses.dataclass(frozen=True)
class Region:
  """A named place.

  Attributes:
    owner: The table, floor, fixture or object that it belongs to.
    rectangles: On a table or floor, `(x_min, y_min, x_max, y_max)` each.
    yaw: The range of headings of a fixture placed there.
  """

  owner: str
  rectangles: tuple[Rectangle, ...]
  yaw: tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Problem:
  """A task file. Names are in lower case, as LIBERO reads them.

  Attributes:
    arena: The problem's name, which picks the room.
    fixtures: Category by instance name. One of them is the table or floor.
    objects: Category by instance name, in the order of the state vector.
    regions: Regions by their full name, which starts with the owner's.
    initial: What holds at the start, such as `("on", "plate_1", REGION)`.
    goal: What must all hold for success.
  """

  arena: str
  fixtures: Mapping[str, str]
  objects: Mapping[str, str]
  regions: Mapping[str, Region]
  initial: tuple[Predicate, ...]
  goal: tuple[Predicate, ...]


def read(path: pathlib.Path) -> Problem:
  """Parses a task file."""
  try:
    return _problem(_nest(path.read_text(encoding="utf-8-sig")))
  except KeyError as error:
    reason = f"it has no {error.args[0]} entry"
  except (ValueError, IndexError, TypeError) as error:
    reason = str(error)
  raise errors.UserError(
    f"{path} is not a valid task file: {reason}. Restore it, or run "
    "`vlatrace download libero`."
  )


def _nest(text: str) -> list[Any]:
  """Turns the file's one parenthesised expression into nested lists."""
  stack: list[list[Any]] = [[]]
  opened_on = []
  for number, line in enumerate(text.lower().splitlines(), start=1):
    for token in re.findall(r"[()]|[^\s()]+", line.partition(";")[0]):
      if token == "(":
        stack.append([])
        opened_on.append(number)
      elif token != ")":
        stack[-1].append(token)
      elif opened_on:
        opened_on.pop()
        closed = stack.pop()
        stack[-1].append(closed)
      else:
        raise ValueError(f"line {number} closes a bracket that is not open")
  if opened_on:
    raise ValueError(f"the bracket on line {opened_on[-1]} is never closed")
  if len(stack[0]) != 1 or stack[0][0][:1] != ["define"]:
    raise ValueError("it is not one (define ...) expression")
  return stack[0][0]


def _problem(tree: list[Any]) -> Problem:
  sections = {section[0]: section[1:] for section in tree[1:]}
  (goal,) = sections[":goal"]
  goal = goal[1:] if goal[0] == "and" else [goal]
  if not goal or not all(isinstance(word, str) for p in goal for word in p):
    raise ValueError("the goal is not a conjunction of predicates")
  regions = {}
  for name, *entries in sections[":regions"]:
    fields = {entry[0]: entry[1] for entry in entries}
    low, high = fields.get(":yaw_rotation", [(0, 0)])[-1]
    regions[f"{fields[':target']}_{name}"] = Region(
      owner=fields[":target"],
      rectangles=tuple(
        (float(x0), float(y0), float(x1), float(y1))
        for x0, y0, x1, y1 in fields.get(":ranges", [])
      ),
      yaw=(float(low), float(high)),
    )
  return Problem(
    arena=sections["problem"][0],
    fixtures=_categories(sections[":fixtures"]),
    objects=_categories(sections[":objects"]),
    regions=regions,
    initial=tuple(map(tuple, sections[":init"])),
    goal=tuple(map(tuple, goal)),
  )


def _categories(words: list[str]) -> dict[str, str]:
  """Reads `plate_1 plate_2 - plate ...`."""
  by_category: dict[str, list[str]] = {}
  names: list[str] = []
  remaining = iter(words)
  for word in remaining:
    if word == "-":
      by_category[next(remaining, "")] = names
      names = []
    else:
      names.append(word)
  if names or "" in by_category:
    raise ValueError(f"{' '.join(names) or 'an object'} has no category")
  return {name: kind for kind, group in by_category.items() for name in group}
