"""Reads LIBERO's task files, which are written in BDDL."""

from collections.abc import Collection, Mapping, Sequence
import dataclasses
import math
import pathlib
import re
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import arenas
from vlatrace_jax.system import lists

Predicate = tuple[str, ...]
Rectangle = tuple[float, float, float, float]

_SECTIONS = (
  ":domain",
  ":requirements",
  ":language",
  ":regions",
  ":fixtures",
  ":objects",
  ":obj_of_interest",
  ":init",
  ":goal",
)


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
    of_interest: The things and regions that the task is about.
    language: Its own wording, which LIBERO's evaluations do not use.
    path: The file.
    lines: Where each predicate and each name first stands in it.
    room: The one that `arena` names, if it is none of LIBERO's own.
  """

  arena: str
  fixtures: Mapping[str, str]
  objects: Mapping[str, str]
  regions: Mapping[str, Region]
  initial: tuple[Predicate, ...]
  goal: tuple[Predicate, ...]
  of_interest: tuple[str, ...]
  language: str
  path: pathlib.Path = dataclasses.field(compare=False)
  lines: Mapping[Any, int] = dataclasses.field(compare=False)
  room: arenas.Arena | None = None

  def owner(self, name: str) -> str:
    """Returns what a region belongs to. Anything else is its own."""
    return self.regions[name].owner if name in self.regions else name

  @property
  def unplaced(self) -> list[str]:
    """The objects that `:init` gives no place."""
    placed = _placed(self.initial)
    return [name for name in self.objects if name not in placed]

  def error(self, about: str | Predicate, problem: str) -> errors.UserError:
    """Returns an error that says where a name or a predicate stands."""
    line = f"line {self.lines[about]} of " if about in self.lines else ""
    return errors.UserError(f"At {line}{self.path}: {problem}.")

  def check_names(self, predicate: Predicate) -> None:
    """Refuses a predicate about what the file does not declare."""
    known = [*self.objects, *self.fixtures, *self.regions]
    for name in predicate[1:]:
      if name not in known:
        unknown = errors.unknown("object or region", name, known)
        raise self.error(predicate, str(unknown).rstrip("."))


class _Node(list):
  """What stands between two brackets."""

  def __init__(self, line: int):
    super().__init__()
    self.line = line


class _LineError(ValueError):
  def __init__(self, line: int, problem: str):
    super().__init__(problem)
    self.line = line


def read(path: pathlib.Path) -> Problem:
  """Parses a task file."""
  try:
    return _problem(path, *_nest(lists.text_of(path)))
  except _LineError as error:
    raise errors.UserError(
      f"{path} is not a valid task file: on line {error.line}, {error}. "
      "Correct it; `vlatrace download libero` restores LIBERO's own."
    ) from None


def _nest(text: str) -> tuple[_Node, dict[Any, int]]:
  """Turns the file's one expression into nested lists, and notes the lines."""
  stack = [_Node(1)]
  lines: dict[Any, int] = {}
  for number, line in enumerate(text.lower().splitlines(), start=1):
    for token in re.findall(r"[()]|[^\s()]+", line.partition(";")[0]):
      if token in _SECTIONS and len(stack) > 3:
        raise _LineError(stack[-2].line, "a bracket opens that is never closed")
      if stack[0] and len(stack) == 1:
        raise _LineError(stack[0].line, "a bracket ends the file too early")
      if token == "(":
        stack.append(_Node(number))
      elif len(stack) == 1:
        raise _LineError(number, f"{token!r} stands before (define")
      elif token != ")":
        stack[-1].append(token)
        if stack[-1][0] in ("problem", ":objects", ":fixtures"):
          lines.setdefault(token, number)
      else:
        closed = stack.pop()
        stack[-1].append(closed)
        stack[0].line = number
  if len(stack) > 1:
    raise _LineError(stack[-1].line, "a bracket opens that is never closed")
  if not stack[0] or stack[0][0][:1] != ["define"]:
    raise _LineError(1, "there is no (define ...)")
  return stack[0][0], lines


def _problem(path: pathlib.Path, tree: _Node, lines: dict[Any, int]) -> Problem:
  sections = _entries(tree, ("problem", *_SECTIONS))
  for name in ("problem", ":regions", ":fixtures", ":init", ":goal"):
    if len(sections.get(name, ())) < 2:
      line = sections.get(name, tree).line
      raise _LineError(line, f"the {name} entry is missing or empty")
  goal = sections[":goal"]
  if len(goal) > 2:
    raise _LineError(goal.line, "several goals must be joined by (And ...)")
  goal = goal[1] if goal[1][:1] == ["and"] and goal[1][1:] else goal

  def predicates(node: _Node) -> tuple[Predicate, ...]:
    found = {_words(child, node, least=2): child.line for child in node[1:]}
    lines.update(found)
    return tuple(found)

  def words(name: str) -> tuple[str, ...]:
    return _words(sections[name], tree)[1:] if name in sections else ()

  initial = predicates(sections[":init"])
  placed = _placed(initial)

  def categories(name: str) -> dict[str, str]:
    return _categories(words(name), placed, sections.get(name, tree).line)

  listed = sections[":regions"]
  return Problem(
    arena=words("problem")[0],
    fixtures=categories(":fixtures"),
    objects=categories(":objects"),
    regions=dict(_region(region, listed) for region in listed[1:]),
    initial=initial,
    goal=predicates(goal),
    of_interest=words(":obj_of_interest"),
    language=" ".join(words(":language")),
    path=path,
    lines=lines,
  )


def _placed(initial: Sequence[Predicate]) -> set[str]:
  return {fact[1] for fact in initial if fact[0] in ("on", "in")}


def _entries(node: _Node, known: Sequence[str]) -> dict[str, _Node]:
  """Returns a node's children by their first words."""
  entries: dict[str, _Node] = {}
  for child in node[1:]:
    if not isinstance(child, _Node) or not child or child[0] not in known:
      raise _LineError(
        getattr(child, "line", node.line),
        f"one of ({' ...), ('.join(known)} ...) is expected",
      )
    if entries.setdefault(child[0], child) != child:
      raise _LineError(child.line, f"{child[0]} is given a second time")
  return entries


def _words(node: Any, parent: _Node, least: int = 1) -> tuple[str, ...]:
  if not isinstance(node, _Node):
    raise _LineError(parent.line, f"{node!r} lacks its brackets")
  if len(node) < least or not all(isinstance(word, str) for word in node):
    raise _LineError(node.line, "a list of plain words is expected")
  return tuple(node)


def _region(node: Any, parent: _Node) -> tuple[str, Region]:
  if not isinstance(node, _Node) or not node or isinstance(node[0], _Node):
    line = getattr(node, "line", parent.line)
    raise _LineError(line, "a region is (NAME (:target ...) ...)")
  name = node[0]
  fields = _entries(node, (":target", ":ranges", ":yaw_rotation", ":rgba"))
  if ":target" not in fields:
    raise _LineError(node.line, f"the region {name} has no :target")
  owner = _words(fields[":target"], node, least=2)[1]
  yaws = _numbers(fields.get(":yaw_rotation"), 2) or [(0.0, 0.0)]
  rectangles = tuple(_numbers(fields.get(":ranges"), 4))
  return f"{owner}_{name}", Region(owner, rectangles, yaws[-1])


def _numbers(field: _Node | None, count: int) -> list[Any]:
  """Reads `(:ranges ((1 2 3 4) ...))`."""
  if field is None:
    return []
  if len(field) != 2 or not isinstance(field[1], _Node):
    raise _LineError(field.line, f"{field[0]} needs a list of lists of numbers")
  rows = []
  for row in field[1]:
    words = _words(row, field)
    try:
      rows.append(tuple(map(float, words)))
    except ValueError:
      rows.append(())
    if len(rows[-1]) != count or not all(map(math.isfinite, rows[-1])):
      raise _LineError(row.line, f"({' '.join(words)}) is not {count} numbers")
  return rows


def _categories(
  words: Sequence[str], placed: Collection[str], line: int
) -> dict[str, str]:
  """Reads `plate_1 plate_2 - plate ...`."""
  by_category: dict[str, list[str]] = {}
  names: list[str] = []
  remaining = iter(words)
  for word in remaining:
    if word == "-":
      # The original keeps a category's last line only, and its initial states
      # are laid out so. It fails if another line's object is placed; we do not.
      category = next(remaining, "")
      kept = [name for name in by_category.get(category, ()) if name in placed]
      by_category[category] = [name for name in kept if name not in names]
      by_category[category] += names
      names = []
    else:
      names.append(word)
  if names or "" in by_category:
    raise _LineError(line, f"{' '.join(names) or 'a name'} has no category")
  return {name: kind for kind, group in by_category.items() for name in group}
