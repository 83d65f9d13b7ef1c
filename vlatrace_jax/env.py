"""What a sweep needs from a simulated environment."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import failures
from vlatrace_jax import robot as robot_lib
from vlatrace_jax import task as task_lib

# The names in `Env.instances` that make up each region of an image.
INSTANCES_OF_REGION = {
  "gripper": ("gripper",),
  "arm": ("arm", "mount"),
  "robot": ("arm", "mount", "gripper"),
  "background": ("background",),
}


@dataclasses.dataclass(frozen=True)
class Task:
  """One task of a suite.

  Attributes:
    name: The benchmark's own name for it.
    instruction: The text that the policy is given.
  """

  name: str
  instruction: str


class Observation(NamedTuple):
  """What some of an environment's slots see.

  Images are already turned the way that policies are trained on, and masks
  line up with them pixel for pixel. Nothing downstream flips them again.

  Attributes:
    images: RGB bytes, `[slots, cameras, height, width, 3]`.
    state: Hand position, axis-angle and two finger positions, `[slots, 8]`.
    masks: Indices into `Env.instances`, `[slots, cameras, height, width]`, if
      they were asked for.
  """

  images: np.ndarray
  state: np.ndarray
  masks: np.ndarray | None = None


class Progress(NamedTuple):
  """What became of each slot in one call of `Env.step`, `[slots]` each.

  Attributes:
    steps: How many actions were executed.
    success: Whether the goals ended the episode after the last of them.
    diverged: Whether the simulation broke down. The slot needs a reset.
  """

  steps: np.ndarray
  success: np.ndarray
  diverged: np.ndarray


class Env(Protocol):
  """A batch of slots, each running an episode of the same scene.

  A user's own needs only `slots`, `reset`, `step` and `observe`.
  """

  @property
  def slots(self) -> int:
    """How many episodes run at once."""

  @property
  def instances(self) -> tuple[str, ...]:
    """What each value of a mask stands for."""

  @property
  def steps_per_second(self) -> int:
    """The control rate."""

  def reset(self, slot: int, task: int, trial: int) -> None:
    """Puts one slot at the start of an episode."""

  def step(self, actions: np.ndarray, counts: np.ndarray) -> Progress:
    """Executes each slot's actions, stopping early on success or divergence.

    Args:
      actions: `[slots, steps, action_width]`.
      counts: How many of them each slot executes at most, `[slots]`.
    """

  def observe(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> Observation:
    """Renders the named cameras (`main`, `wrist`), which may be none."""

  def describe(self) -> Mapping[str, Any]:
    """Returns the renderer in use and its speed, for the run's manifest."""

  def close(self) -> None:
    """Frees the simulator and its renderers."""


@runtime_checkable
class DeviceEnv(Env, Protocol):
  """An environment drawn in JAX. Its `step` takes arrays on the device."""

  @property
  def image_size(self) -> int:
    """The side of the images that a policy is shown."""

  def look(self, slots: Sequence[int], cameras: Sequence[str]) -> jax.Array:
    """Returns a row of images for every slot. Only `slots` need be drawn."""

  def look_with_masks(
    self, slots: Sequence[int], cameras: Sequence[str]
  ) -> tuple[jax.Array, jax.Array]:
    """Returns the same images, and their instance masks."""

  def film(self, slots: Sequence[int], cameras: Sequence[str]) -> np.ndarray:
    """Returns what `observe` would draw, but large enough for people."""


@runtime_checkable
class ProbedEnv(Env, Protocol):
  """An environment that runs edited tasks, and says what an episode did."""

  def reset(
    self,
    slot: int,
    task: int,
    trial: int,
    brief: task_lib.TaskSpec | None = None,
  ) -> None:
    """Starts an episode, or raises `task.UnplayableError`."""

  def verdict(self, slot: int) -> task_lib.Verdict:
    """Returns what a slot's episode has done."""


class GraspingEnv(Env, Protocol):
  """An environment in which conditions can wait for the first grasp."""

  def has_grasped(self, slot: int) -> bool:
    """Returns whether the gripper has touched a thing while told to close."""


class Inspection(NamedTuple):
  """What a simulator knows of one slot beside what a policy is shown.

  Attributes:
    positions: Each object's and fixture's, `[3]` in metres, by its name.
    holding: Whether the gripper touches a thing while it is told to close.
  """

  positions: Mapping[str, np.ndarray]
  holding: bool


class InspectableEnv(Env, Protocol):
  """An environment whose objects can be the targets of linear read-outs."""

  def inspect(self, slot: int) -> Inspection:
    """Returns where things are now, and whether one is held."""


class TrackedEnv(Env, Protocol):
  """An environment whose failures can be told apart, and its episodes drawn."""

  def path(self, slot: int) -> failures.Path | None:
    """Returns where things were after each step, if any has been taken."""


class PipelinedEnv(Env, Protocol):
  """An environment that lets rendering, physics and the policy overlap.

  It may have either member without the other.
  """

  @property
  def steps_in_parts(self) -> bool:
    """Whether a slot that takes no step costs next to nothing.

    An environment that has this, true or false, may be open beside another.
    """

  def observe_later(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> Callable[[], Observation]:
    """Starts `observe`, and returns a function that waits for it."""


class Capabilities(NamedTuple):
  """Which of the optional members an open environment has.

  Attributes:
    draws_on_device: Whether it is a `DeviceEnv`.
    gives_verdicts: Whether it has `ProbedEnv.verdict`.
    observes_later: Whether it has `PipelinedEnv.observe_later`.
    steps_in_parts: See `PipelinedEnv`.
    can_overlap: Whether it may be open beside another environment.
    detects_grasps: Whether it is a `GraspingEnv`.
    keeps_paths: Whether it is a `TrackedEnv`.
    steps_on_any_thread: Whether another thread may call `step` while images
      are awaited. Only our own environments say so.
  """

  draws_on_device: bool
  gives_verdicts: bool
  observes_later: bool
  steps_in_parts: bool
  can_overlap: bool
  detects_grasps: bool
  keeps_paths: bool = False
  steps_on_any_thread: bool = False


def capabilities(environment: Env) -> Capabilities:
  """Looks at an environment's members. Call it once, when that is opened."""
  steps_in_parts = getattr(environment, "steps_in_parts", None)
  return Capabilities(
    draws_on_device=isinstance(environment, DeviceEnv),
    gives_verdicts=callable(getattr(environment, "verdict", None)),
    observes_later=hasattr(environment, "observe_later"),
    steps_in_parts=bool(steps_in_parts),
    can_overlap=steps_in_parts is not None,
    detects_grasps=hasattr(environment, "has_grasped"),
    keeps_paths=callable(getattr(environment, "path", None)),
    # Ask its class: a user's wrapper may forward attributes to one of ours.
    steps_on_any_thread=bool(steps_in_parts)
    and getattr(type(environment), "steps_on_any_thread", False),
  )


class Suite(Protocol):
  """Tasks, their starting states, and a way to simulate them.

  A user's own needs only `tasks`, `max_steps` and `open`.
  """

  @property
  def name(self) -> str:
    """The name that `--suite` takes."""

  @property
  def tasks(self) -> Sequence[Task]:
    """The tasks, in the benchmark's order."""

  @property
  def max_steps(self) -> int:
    """The benchmark's limit on an episode's length."""

  @property
  def env_seed(self) -> int:
    """Which set of starts is in use."""

  def choose_physics(self, physics: str) -> str:
    """Resolves `auto`, and refuses an engine that cannot run this suite."""

  def check_ready(self, tasks: Sequence[int], cameras: Sequence[str]) -> None:
    """Raises now if a file or a renderer would be found missing later."""

  def trials(self, task: int) -> int:
    """Returns how many starts a task has."""

  def fingerprint(self, task: int, trial: int) -> str:
    """Returns a digest that changes whenever the scene or the start does."""

  def caveats(self, task: int) -> Sequence[str]:
    """Returns why a task's results cannot be compared with published ones."""

  def group_by_scene(self, tasks: Sequence[int]) -> list[list[int]]:
    """Splits tasks into groups that can share a batch."""

  def open(
    self, tasks: Sequence[int], *, physics: str, slots: int | None = None
  ) -> Env:
    """Builds the environment of tasks that share a scene."""


@runtime_checkable
class SeededSuite(Suite, Protocol):
  """A suite whose starts are drawn, so that a sweep's seed changes them."""

  def with_seed(self, seed: int) -> "SeededSuite":
    """Returns the same tasks with the starts of another seed."""


@runtime_checkable
class FileSuite(Suite, Protocol):
  """A suite that is named after a user's file or folder."""

  @property
  def spellings(self) -> Sequence[str]:
    """The names that a list may call it by."""

  def with_shortened_name(self) -> "FileSuite":
    """Returns the same suite under the name that release 0.1 gave it."""


@runtime_checkable
class VariantSuite(Suite, Protocol):
  """A benchmark of varied tasks, of whose files a user may have only some."""

  def settings(self) -> Mapping[str, Any]:
    """Returns the options that alter its episodes."""

  def category(self, task: int) -> str:
    """Returns the kind of variation that a task has."""

  def missing_tasks(self) -> Mapping[int, str]:
    """Returns why each task that would be run by default cannot be."""


@runtime_checkable
class AbsoluteSuite(Suite, Protocol):
  """A suite whose controller can take absolute poses."""

  def with_absolute_actions(self) -> "AbsoluteSuite":
    """Returns the same suite, in which an action is a pose to reach."""


@runtime_checkable
class ProbedSuite(Suite, Protocol):
  """A suite whose tasks are data. Its environments are `ProbedEnv`s."""

  def brief(self, task: int) -> task_lib.TaskSpec:
    """Returns a task as it is usually run."""

  def scenery(self, task: int) -> task_lib.SceneObjects:
    """Returns what a task's scene holds."""

  def check(self, task: int, brief: task_lib.TaskSpec) -> None:
    """Refuses goals and changes that a task's scene cannot have."""

  def open(
    self,
    tasks: Sequence[int],
    *,
    physics: str,
    slots: int | None = None,
    edited: Sequence[tuple[int, task_lib.TaskSpec]] = (),
  ) -> ProbedEnv:
    """Builds an environment that can also run those edits of its tasks."""


def robot_of(suite: Suite) -> robot_lib.Robot | None:
  """Returns the robot that a suite declares, if it declares one."""
  robot = getattr(suite, "robot", None)
  return robot if isinstance(robot, robot_lib.Robot) else None


def summarize(suite: Suite) -> str:
  """Returns a suite's `repr`, without reading its files."""
  return (
    f"<Suite {suite.name!r}: {len(suite.tasks)} tasks, "
    f"max_steps={suite.max_steps}, env_seed={suite.env_seed}>"
  )


class TunableSuite(Suite, Protocol):
  """A suite with choices of how it is simulated. It may have any of these."""

  def with_renderer(self, name: str) -> "TunableSuite":
    """Returns the same suite, drawn by another renderer."""

  def engine_caveats(self, physics: str) -> Sequence[str]:
    """Returns why an engine's results differ from published ones."""

  def slots_for(self, episodes: int | None) -> int:
    """Returns the default batch size for so many episodes."""


class SuiteCapabilities(NamedTuple):
  """Which of the members of `TunableSuite` a suite has.

  Attributes:
    chooses_renderer: Whether it has `with_renderer`.
    has_engine_caveats: Whether it has `engine_caveats`.
    chooses_slots: Whether it has `slots_for`.
  """

  chooses_renderer: bool
  has_engine_caveats: bool
  chooses_slots: bool


def suite_capabilities(suite: Suite) -> SuiteCapabilities:
  """Looks at a suite's members."""
  return SuiteCapabilities(
    chooses_renderer=hasattr(suite, "with_renderer"),
    has_engine_caveats=hasattr(suite, "engine_caveats"),
    chooses_slots=hasattr(suite, "slots_for"),
  )


def probed(suite: Suite) -> ProbedSuite:
  """Returns a suite for a behaviour probe, or refuses it."""
  if not isinstance(suite, ProbedSuite):
    raise errors.UserError(
      f"{suite.name} does not describe its objects and goals, so it can only "
      "be used for knockouts. See `env.ProbedSuite`."
    )
  return suite


def targets(
  suite: Suite, task: int, brief: task_lib.TaskSpec | None = None
) -> tuple[str, ...]:
  """Returns the instances that a task is about, of which there must be one."""
  probed_suite = probed(suite)
  names = (brief or probed_suite.brief(task)).targets
  try:
    if found := probed_suite.scenery(task).instances(names):
      return found
    problem = f"Its targets are {' and '.join(names) or 'not named'}."
  except errors.UserError as error:
    problem = str(error)
  raise errors.UserError(
    f"The target of {suite.name} task {task} resolves to nothing. {problem} "
    "Name an object or fixture under :obj_of_interest."
  )


def check_actions(actions: Any, slots: int, width: int) -> None:
  """Refuses another robot's actions, which would be read only in part."""
  if actions.ndim != 3 or actions.shape[::2] != (slots, width):
    raise errors.UserError(
      f"Actions have shape {actions.shape}, and this environment takes "
      f"[{slots}, steps, {width}]. Use a checkpoint that was trained for one "
      "arm."
    )


def choose_tasks(suite: Suite, tasks: Sequence[int] | None) -> tuple[int, ...]:
  """Returns valid task numbers, each once and in order; all for None."""
  if tasks is None:
    # A copy of one of LIBERO's forks may hold only some of a suite's files.
    return tuple(getattr(suite, "present", range(len(suite.tasks))))
  if not len(tasks):
    raise errors.UserError(
      "tasks is empty; name some, or leave it out for all."
    )
  last, name = len(suite.tasks) - 1, f"In {suite.name}, task"
  chosen = {errors.check_count(name, t, least=0, most=last) for t in tasks}
  return tuple(sorted(chosen))
