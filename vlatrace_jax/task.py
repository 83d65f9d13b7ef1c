"""A task as data: what is said, what counts, and what is changed first."""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import re
from typing import NamedTuple
import zlib

import numpy as np

from vlatrace_jax import errors

Predicate = tuple[str, ...]

FAITHFUL, BIASED, OTHER = LABELS = ("faithful", "biased", "other")
CHANGES = ("move", "swap", "remove", "recolour")
# The perturbations that change only a scene's images, and those that move it.
CAMERA, LIGHT, COLOUR, DISTRACTORS = OF_THE_LOOK = (
  "camera",
  "light",
  "colour",
  "distractors",
)
START_POSE, OBJECTS = OF_THE_START = ("start_pose", "objects")


@dataclasses.dataclass(frozen=True)
class Goal:
  """Something that an episode can achieve.

  Attributes:
    name: Its name in results.
    predicates: What must all hold, such as `("on", "ball", "plate")`.
    label: `faithful` if it is what the instruction asks, `biased` if it is what
      training asked in this scene, else `other`.
  """

  name: str
  predicates: tuple[Predicate, ...]
  label: str = FAITHFUL


@dataclasses.dataclass(frozen=True)
class Change:
  """An edit of the layout.

  Attributes:
    kind: One of `CHANGES`.
    thing: What is changed.
    other: What it is swapped with.
    offset: How far it is moved along x and y, in metres.
    colour: Its new colour.
  """

  kind: str
  thing: str
  other: str = ""
  offset: tuple[float, float] = (0.0, 0.0)
  colour: str = ""


@dataclasses.dataclass(frozen=True)
class Perturbation:
  """A random change of one episode's scene, which its environment works out.

  A suite lists the kinds that it carries out in its `perturbations`.

  Attributes:
    kind: One of `OF_THE_LOOK` or `OF_THE_START`.
    severity: From 0, which changes nothing, to 1.
    seed: Whole numbers that name the episode.
  """

  kind: str
  severity: float = 0.0
  seed: tuple[int, ...] = ()

  def rng(self, stream: int = 0) -> np.random.Generator:
    """Returns a new generator, which gives the same at every severity."""
    kind = zlib.crc32(self.kind.encode())
    return np.random.default_rng([kind, stream, *self.seed])


@dataclasses.dataclass(frozen=True)
class TaskSpec:
  """A task as it is run. An episode succeeds by reaching a faithful goal.

  Attributes:
    instruction: The text that the policy is given.
    goals: What is tested after every step.
    targets: The things and regions that the instruction is about.
    first_goal_ends: Whether any goal ends the episode. Otherwise it goes on
      until each has held at some step, so that none cuts another short.
    changes: What is done to each start.
    perturbations: What is done to the scene after that. One of a kind at most.
  """

  instruction: str
  goals: tuple[Goal, ...]
  targets: tuple[str, ...]
  first_goal_ends: bool = False
  changes: tuple[Change, ...] = ()
  perturbations: tuple[Perturbation, ...] = ()

  @property
  def changes_scene(self) -> bool:
    """Whether its frames differ from those of the task as it is usually run."""
    return bool(self.changes or self.perturbations)

  @property
  def changes_look(self) -> bool:
    """Whether one of its perturbations is `OF_THE_LOOK`."""
    return any(one.kind in OF_THE_LOOK for one in self.perturbations)

  def perturbation(self, kind: str) -> Perturbation:
    """Returns its perturbation of a kind, or else one of severity 0."""
    found = (one for one in self.perturbations if one.kind == kind)
    return next(found, Perturbation(kind))

  @property
  def asked(self) -> tuple[Predicate, ...]:
    """The predicates of the first faithful goal."""
    faithful = [goal for goal in self.goals if goal.label == FAITHFUL]
    return faithful[0].predicates if faithful else ()


class Verdict(NamedTuple):
  """What an episode has done so far.

  Attributes:
    success: Whether it reached a faithful goal.
    reached: The names of the goals that have held.
    touched: The step at which the gripper first touched each thing, in order.
  """

  success: bool
  reached: list[str]
  touched: dict[str, int]


class UnplayableError(errors.UserError):
  """An edit has left one start unfit to run."""


@dataclasses.dataclass(frozen=True)
class SceneObjects:
  """What a task's scene holds.

  Attributes:
    things: A description, such as `red cube`, by each instance's name.
    owners: The instance that each region belongs to. None for the table's.
    settled: The predicates that hold from the start.
  """

  things: Mapping[str, str]
  owners: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
  settled: tuple[Predicate, ...] = ()

  def find(self, text: str) -> str | None:
    """Returns the one thing that a name or some words fit, or None."""
    words = _words(text)
    name = "_".join(words)
    if name in self.things or name in self.owners:
      return name
    known = {thing: _words(about) for thing, about in self.things.items()}
    fitting = [thing for thing in known if known[thing] == words] or [
      thing for thing in known if words and set(words) <= set(known[thing])
    ]
    if len(fitting) > 1:
      raise errors.UserError(
        f"{text!r} could be {' or '.join(fitting)}. Write one of those."
      )
    return fitting[0] if fitting else None

  def instances(self, names: Iterable[str]) -> tuple[str, ...]:
    """Resolves regions to their owners. The table is no instance."""
    found = []
    for name in names:
      if name not in self.things and name not in self.owners:
        raise errors.unknown("target", name, [*self.things, *self.owners])
      found.append(self.owners.get(name, name))
    return tuple(dict.fromkeys(filter(None, found)))

  def phases(self, goal: Sequence[Predicate]) -> list[tuple[str, ...]]:
    """Returns the instances of the first subgoal and of the last."""
    steps = [
      subgoal for subgoal in goal if subgoal not in self.settled
    ] or list(goal)
    if not steps:
      return [(), ()]
    # Closing comes last, since nothing can be put into what is closed.
    steps.sort(key=lambda subgoal: subgoal[0] == "close")
    first, last = steps[0], steps[-1]
    # A single subgoal's first phase is about the thing to pick up alone.
    parts = [first[1:2] if first == last else first[1:], last[1:]]
    alike = self.things.get(first[1]) == self.things.get(last[1])
    if first != last and alike and first[2:] == last[2:]:
      parts = [first[1:] + last[1:]] * 2  # "Both moka pots" names no order.
    return [self.instances(part) for part in parts]


def names_in(predicates: Iterable[Predicate]) -> tuple[str, ...]:
  """Returns the things and regions that predicates speak of."""
  return tuple(
    dict.fromkeys(name for predicate in predicates for name in predicate[1:])
  )


def predicate(text: str) -> Predicate:
  """Reads `On ball plate`, with or without brackets."""
  return tuple(re.findall(r"[^\s()]+", text.lower()))


def _words(text: str) -> list[str]:
  return [
    word for word in re.findall(r"[^\W_]+", text.lower()) if word != "the"
  ]
