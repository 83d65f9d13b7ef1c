"""The tabletop's tasks: its suites, and the broad mix for pretraining."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import random
from typing import NamedTuple

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.tabletop import goals as goals_lib
from vlatrace_jax.envs.tabletop import scene

# How cube_1 is told from cube_2 when they have the same colour.
RELATIONS = {
  "left": "left cube",
  "right": "right cube",
  "front": "front cube",
  "back": "back cube",
  "ball": "cube next to the ball",
  "capsule": "cube next to the capsule",
  "mat": "cube on the mat",
}


class Layout(NamedTuple):
  """What the starts of a task have in common.

  Attributes:
    colors: Each object's colour, or None where every start draws its own.
    relation: One of `RELATIONS` if the cubes are twins, else None.
  """

  colors: tuple[str | None, ...]
  relation: str | None = None


@dataclasses.dataclass(frozen=True)
class Task(env.Task):
  """A tabletop task.

  Attributes:
    layout: Its starts.
    subgoals: One or two pairs of an object and the item to put it on.
    trained: In a counterfactual task, the pair that fine-tuning has instead.
  """

  layout: Layout
  subgoals: tuple[tuple[str, str], ...]
  trained: tuple[str, str] | None = None

  @functools.cached_property
  def brief(self) -> task_lib.TaskSpec:
    """The task as data."""
    asked = tuple(("on", *pair) for pair in self.subgoals)
    targets = task_lib.names_in(asked)
    if self.trained is None:
      goals = (task_lib.Goal("goal", asked),)
      return task_lib.TaskSpec(self.instruction, goals, targets)
    labels = {
      asked[0]: task_lib.FAITHFUL,
      ("on", *self.trained): task_lib.BIASED,
    }
    either = [
      task_lib.Goal(" ".join(predicate), (predicate,), label)
      for predicate, label in labels.items()
    ]
    return task_lib.TaskSpec(
      self.instruction, tuple(either), targets, first_goal_ends=True
    )

  @property
  def scenery(self) -> task_lib.SceneObjects:
    """Its items, with the colours that all its starts share."""
    shapes = zip(self.layout.colors, scene.SHAPES, strict=True)
    words = [" ".join(filter(None, pair)) for pair in shapes] + list(
      scene.PLACES
    )
    return task_lib.SceneObjects(dict(zip(scene.ITEMS, words, strict=True)))

  @property
  def goal(self) -> np.ndarray:
    """The subgoals as `goals` takes them."""
    return goals_lib.encode(self.brief.asked)


_PICK = "pick up the {} and place it on the {}"
_PUT = "put the {} on the {}"
_BOTH = "put the {} on the {} and the {} on the {}"


def _task(template: str, layout: Layout, *subgoals: tuple[str, str]) -> Task:
  def called(item: str) -> str:
    if item in scene.PLACES:
      return item
    if layout.relation and item == "cube_1":
      return RELATIONS[layout.relation]
    index = scene.OBJECTS.index(item)
    return " ".join(filter(None, [layout.colors[index], scene.SHAPES[index]]))

  text = template.format(*(called(item) for pair in subgoals for item in pair))
  return Task(text.replace(" ", "_"), text, layout, subgoals)


def _colored(**colors: str) -> Layout:
  return Layout(tuple(map(colors.get, scene.OBJECTS)))


def _twins(relation: str) -> Layout:
  return Layout(("red", "red", None, None), relation)


def _long(
  first: tuple[str, str], second: tuple[str, str], **colors: str
) -> Task:
  return _task(_BOTH, _colored(**colors), first, second)


def _counterfactual(layout: Layout, asked: str, trained: str) -> Task:
  task = _task(_PICK, layout, (asked, "plate"))
  return dataclasses.replace(task, trained=(trained, "plate"))


_GOAL_SCENE = Layout(("red", "blue", "green", "yellow"))

SUITES: Mapping[str, Sequence[Task]] = {
  "tabletop_spatial": tuple(
    _task(_PICK, _twins(relation), ("cube_1", "plate"))
    for relation in ("left", "right", "ball", "capsule", "mat")
  ),
  "tabletop_object": tuple(
    _task(_PICK, _colored(**{name: color}), (name, "plate"))
    for name, color in [
      ("cube_1", "green"),
      ("cube_1", "purple"),
      ("cube_1", "yellow"),
      ("ball", "blue"),
      ("capsule", "cyan"),
    ]
  ),
  "tabletop_goal": tuple(
    _task(_PUT, _GOAL_SCENE, subgoal)
    for subgoal in [
      ("cube_1", "plate"),
      ("cube_2", "mat"),
      ("ball", "mat"),
      ("capsule", "plate"),
      ("cube_1", "cube_2"),
    ]
  ),
  "tabletop_long": (
    _long(("cube_1", "plate"), ("ball", "mat"), cube_1="cyan", ball="red"),
    _long(
      ("cube_1", "mat"), ("cube_2", "plate"), cube_1="green", cube_2="yellow"
    ),
    _long(
      ("ball", "plate"), ("capsule", "mat"), ball="purple", capsule="green"
    ),
    _long(
      ("capsule", "plate"), ("cube_1", "mat"), capsule="blue", cube_1="purple"
    ),
    _long(
      ("cube_1", "plate"), ("cube_2", "cube_1"), cube_1="blue", cube_2="yellow"
    ),
  ),
  # Scenes of the suites above, with instructions that fine-tuning never has.
  "tabletop_unseen": (
    _task(_PUT, _GOAL_SCENE, ("cube_2", "plate")),
    _task(_PUT, _GOAL_SCENE, ("ball", "plate")),
    _task(_PUT, _GOAL_SCENE, ("capsule", "mat")),
    _task(_PICK, _twins("left"), ("ball", "plate")),
    _task(_PICK, _twins("ball"), ("capsule", "plate")),
    _task(_PICK, _colored(cube_1="green"), ("ball", "plate")),
  ),
  # Likewise, and scored as LIBERO-CF is: against what the scene was trained on.
  "tabletop_cf": (
    _counterfactual(_twins("ball"), "capsule", "cube_1"),
    _counterfactual(_twins("capsule"), "ball", "cube_1"),
    _counterfactual(_twins("mat"), "ball", "cube_1"),
    _counterfactual(_colored(cube_1="green"), "capsule", "cube_1"),
    _counterfactual(_colored(cube_1="purple"), "ball", "cube_1"),
  ),
}
FINE_TUNING = tuple(SUITES)[:4]
MAX_STEPS = dict.fromkeys(SUITES, 50) | {"tabletop_long": 100}


def random_task(rng: random.Random) -> Task:
  """Draws from the broad mix: any colours, objects, relations and places."""
  colors: list[str | None] = [*rng.sample(list(scene.COLORS), 2)]
  # There is one ball and one capsule, so their colours may go unsaid.
  colors += rng.choices([*scene.COLORS, None], k=2)
  layout = Layout(tuple(colors))
  first, second = rng.sample(scene.OBJECTS, 2)
  place, other_place = rng.sample(scene.PLACES, 2)
  template, kind = rng.choice([_PICK, _PUT]), rng.random()
  if kind < 0.3:
    relation = rng.choice(list(RELATIONS))
    layout = Layout((colors[0], colors[0], *colors[2:]), relation)
    place = "plate" if relation == "mat" else place
    first = "cube_1" if kind < 0.27 else rng.choice(["ball", "capsule"])
    return _task(template, layout, (first, place))
  if kind < 0.62:
    return _task(template, layout, (first, place))
  if kind < 0.72:
    return _task(template, layout, ("cube_1", "cube_2"))
  if kind < 0.92:
    return _task(_BOTH, layout, (first, place), (second, other_place))
  return _task(_BOTH, layout, ("cube_1", place), ("cube_2", "cube_1"))
