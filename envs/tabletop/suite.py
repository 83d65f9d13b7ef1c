"""One of the tabletop's suites: its tasks, starts and environment."""

from __future__ import annotations

from collections.abc import Sequence
import hashlib
import random
from typing import TYPE_CHECKING

import jax

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import robot as robot_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import editing
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.envs.tabletop import starts
from vlatrace_jax.system import host

if TYPE_CHECKING:
  from vlatrace_jax.envs.tabletop import environment

_ENGINES = ("mujoco", "mjx")

_MOST_SEED = 2**32 - 1
_SLOTS_ON_CPUS, _SLOTS_ON_AN_ACCELERATOR = 128, 4096
_SLOTS_FOR_A_CORE = 24  # A call of a small model, in each of three stages.
_BYTES_OF_A_SLOT = 2**22  # XLA plans 2.2 MB for each, mostly for images.


class Suite:
  """Implements `env.SeededSuite` and `env.ProbedSuite`. See `envs.load`."""

  robot = robot_lib.SINGLE_ARM
  perturbations = task_lib.OF_THE_LOOK + task_lib.OF_THE_START

  def __init__(self, name: str, env_seed: int, seed: int = 0):
    self.name = name
    self.tasks = catalog.SUITES[name]
    self.max_steps = catalog.MAX_STEPS[name]
    self.env_seed = errors.check_count(
      "env_seed", env_seed, least=0, most=_MOST_SEED
    )
    self.seed = errors.check_count("seed", seed, least=0, most=_MOST_SEED)

  def __repr__(self) -> str:
    return env.summarize(self)

  def with_seed(self, seed: int) -> Suite:
    """Returns the same tasks with the starts of another seed."""
    return Suite(self.name, self.env_seed, seed)

  def choose_physics(self, physics: str) -> str:
    """Resolves `auto`, and refuses an engine that cannot run the tabletop."""
    if physics == "auto":
      return "mujoco" if jax.default_backend() == "cpu" else "mjx"
    if physics not in _ENGINES:
      raise errors.UserError(
        f"--physics={physics} cannot run {self.name}. Choose from: auto, "
        f"{', '.join(_ENGINES)}."
      )
    return physics

  def check_ready(self, tasks: Sequence[int], cameras: Sequence[str]) -> None:
    """Does nothing: the tabletop needs no files and no OpenGL."""

  def trials(self, task: int) -> int:
    """Returns how many starts a task has: as many as noise can tell apart."""
    return _MOST_SEED

  def start(self, task: int, trial: int) -> scene.Configuration:
    """Returns the state in which the policy takes its first step."""
    task = errors.check_count("task", task, least=0, most=len(self.tasks) - 1)
    trial = errors.check_count("trial", trial, least=0)
    # Training seeds its starts with other words, so it never sees these.
    name = f"trial {self.name} {self.env_seed} {self.seed} {task} {trial}"
    return starts.draw(self.tasks[task].layout, random.Random(name))

  def fingerprint(self, task: int, trial: int) -> str:
    """Returns a digest that changes whenever the scene or the start does."""
    digest = hashlib.sha256(
      f"{scene.REVISION} {self.tasks[task].name}".encode()
    )
    for array in self.start(task, trial):
      digest.update(array.tobytes())
    return digest.hexdigest()[:12]

  def caveats(self, task: int) -> list[str]:
    """Returns no reasons: nothing stands in for any part of the tabletop."""
    return []

  def brief(self, task: int) -> task_lib.TaskSpec:
    """Returns a task as it is usually run."""
    return self.tasks[task].brief

  def scenery(self, task: int) -> task_lib.SceneObjects:
    """Returns what a task's scene holds."""
    return self.tasks[task].scenery

  def check(self, task: int, brief: task_lib.TaskSpec) -> None:
    """Refuses goals and changes that the tabletop cannot have."""
    editing.check(brief.changes)
    for goal in brief.goals:
      goals.encode(goal.predicates)

  def group_by_scene(self, tasks: Sequence[int]) -> list[list[int]]:
    """Returns one group, since all tasks share the scene."""
    return [list(tasks)]

  def slots_for(self, episodes: int | None) -> int:
    """Returns the default batch size for so many episodes, if that is known."""
    if jax.default_backend() == "cpu":  # A CPU skips idle slots.
      return max(_SLOTS_ON_CPUS, _SLOTS_FOR_A_CORE * host.cores())
    each = devices.fitting(_SLOTS_ON_AN_ACCELERATOR, _BYTES_OF_A_SLOT)
    most = each * jax.local_device_count()
    if episodes is None:
      return most
    # A power of two, so that sweeps of similar sizes share their programs.
    return min(most, 2 ** (episodes - 1).bit_length())

  def open(
    self,
    tasks: Sequence[int],
    *,
    physics: str,
    slots: int | None = None,
    edited: Sequence[tuple[int, task_lib.TaskSpec]] = (),
  ) -> environment.Environment:
    """Builds the environment, which can run any edited task."""
    # It loads MJX, which takes seconds that checking a plan does not need.
    from vlatrace_jax.envs.tabletop import environment

    if slots is None:
      slots = self.slots_for(episodes=None)
    return environment.Environment(
      self.tasks,
      self.start,
      physics=self.choose_physics(physics),
      slots=errors.check_count("batch_size", slots),
    )
