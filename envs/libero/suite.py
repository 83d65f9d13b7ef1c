"""One of LIBERO's suites: its tasks, their starts and their environments."""

from collections.abc import Sequence
import copy
import dataclasses
import functools
import hashlib
import json
import pathlib

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import robot as robot_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import distractors
from vlatrace_jax.envs.libero import editing
from vlatrace_jax.envs.libero import environment
from vlatrace_jax.envs.libero import goals
from vlatrace_jax.envs.libero import init_states
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import sources as sources_lib
from vlatrace_jax.envs.libero import start_sampling
from vlatrace_jax.envs.libero import starts
from vlatrace_jax.envs.libero import warm_up
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.rendering import renderers
from vlatrace_jax.system import files

_PUBLISHED_VERSIONS = {"mujoco": "3.2.3", "robosuite": "1.4.1"}
_MEASURED = 'see "Closed-loop agreement" in docs/measurements.md'
_APPROXIMATE_PHYSICS = (
  "its physics is approximate (--physics=mjx simplifies collision shapes; with "
  "pi05-tiny-libero, 30 of 30 episodes ended as on mujoco, and the hand's "
  f"paths were a median of 1.3 mm apart; {_MEASURED})"
)
_APPROXIMATE_PICTURES = (
  "its images are approximate (with --renderer=warp and pi05-tiny-libero, 29 "
  "of 30 episodes ended as with gl, and the hand's paths were a median of 7 mm "
  f"apart; another policy may be more sensitive; {_MEASURED})"
)


class Suite:
  """Implements `env.AbsoluteSuite` and `env.ProbedSuite`. See `envs.load`."""

  robot = robot_lib.SINGLE_ARM
  perturbations = task_lib.OF_THE_LOOK + task_lib.OF_THE_START
  _shows_burners = True

  def __init__(
    self,
    name: str,
    env_seed: int,
    tasks: Sequence[env.Task] | None = None,
    max_steps: int | None = None,
    *,
    libero_root: files.PathLike | None = None,
    robosuite_root: files.PathLike | None = None,
    starts_dir: files.PathLike | None = None,
  ):
    self.name = name
    self.tasks = tasks or catalog.tasks(name)
    self.max_steps = max_steps or catalog.MAX_STEPS[name]
    self.env_seed = errors.check_count(
      "env_seed", env_seed, least=0, most=2**32 - 1
    )
    self._roots = (libero_root, robosuite_root)
    self._absolute = False
    self.renderer = "gl"
    self._starts_dir = None
    if starts_dir is not None:
      self._starts_dir = files.user_path("--starts_dir", starts_dir)
    # Cached for each suite, so that nothing outlives it.
    self._problem = functools.cache(self._read_problem)
    self._task_spec = functools.cache(self._make_task_spec)
    self._recording = functools.cache(self._read_recording)
    self._assembly = functools.cache(self._assemble)
    self._altered = functools.cache(self._find_altered)
    self._warm_up = functools.lru_cache(maxsize=1)(self._build_warm_up)
    self._distractors = functools.lru_cache(maxsize=1)(self._build_distractors)
    self._warmed_up_start = functools.cache(self._warm_up_here)

  def __repr__(self) -> str:
    return env.summarize(self)

  @functools.cached_property
  def sources(self) -> sources_lib.Sources:
    """LIBERO's and robosuite's files."""
    return sources_lib.find(*self._roots)

  def task_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's BDDL file."""
    return self.sources.libero.path(f"bddl_files/{self._stem(task)}.bddl")

  def init_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's initial states, from before the warm-up."""
    stem = self._stem(task)
    return self.sources.libero.path(f"init_files/{stem}.pruned_init")

  def original_task_file(self, task: int) -> pathlib.Path:
    """Returns the path by which the suite's own code names a task."""
    return self.task_file(task)

  def initial_states(self, task: int) -> np.ndarray:
    """Returns the rows of `init_file` that the benchmark runs."""
    return init_states.read(self.init_file(task))

  def reuses_starts(self, task: int) -> bool:
    """Returns whether a task starts as another suite's was recorded to."""
    return False

  def altered_files(self, task: int) -> dict[str, str]:
    """Returns the checksums of a task's files that are not as released."""
    return self.sources.altered([self.init_file(task)]) | self._altered(task)

  def with_absolute_actions(self) -> "Suite":
    """Returns the same suite with a controller that takes poses to reach."""
    changed = copy.copy(self)
    changed._absolute = True
    return changed

  def with_renderer(self, name: str) -> "Suite":
    """Returns the same suite, drawn by `gl` or, less faithfully, by `warp`."""
    changed = copy.copy(self)
    changed.renderer = renderers.choose(name)
    return changed

  def engine_caveats(self, physics: str) -> list[str]:
    """Returns why an engine's results differ from published ones."""
    physics = self.choose_physics(physics)
    approximate = [_APPROXIMATE_PHYSICS] if physics == "mjx" else []
    return approximate + engines.caveats(physics)

  def choose_physics(self, physics: str) -> str:
    """Resolves `auto`, and refuses an engine that cannot run LIBERO."""
    return engines.choose(physics)

  def check_ready(self, tasks: Sequence[int], cameras: Sequence[str]) -> None:
    """Raises now if a file or a renderer would be found missing later."""
    for task in tasks:
      self._altered(task)
    if cameras:
      renderers.check_ready(self.renderer)

  def trials(self, task: int) -> int:
    """Returns how many starts a task has."""
    if recording := self._recording(task):
      return len(recording.starts)
    return len(init_states.read(self.init_file(task)))

  def start(self, task: int, trial: int) -> engine.Start:
    """Returns the state in which the policy takes its first step."""
    errors.check_count("trial", trial, least=0, most=self.trials(task) - 1)
    if recording := self._recording(task):
      return recording.starts[trial]
    return self._warmed_up_start(task, trial)

  def drawn_start(self, task: int, rng: np.random.Generator) -> engine.Start:
    """Returns a new start from the task file's regions, which no trial has."""
    problem, warm = self._problem(task), self._warm_up(self._layout(task))
    state = np.random.RandomState(rng.integers(2**32))
    fixtures = warm.place_fixtures(problem, state)
    row = start_sampling.draw(problem, warm.editor, fixtures, state)
    return warm.run(row, *fixtures)

  def problem(self, task: int) -> bddl.Problem:
    """Returns a task's file, parsed."""
    return self._problem(task)

  def fingerprint(self, task: int, trial: int) -> str:
    """Returns a digest that changes whenever the scene or the start does."""
    digest = hashlib.sha256(json.dumps(self._altered(task)).encode())
    if self._recording(task):
      for array in dataclasses.astuple(self.start(task, trial)):
        digest.update(array.tobytes())
    else:  # What a warm-up starts from, since its last bits vary by machine.
      digest.update(f"{self._stem(task)} {self.env_seed} {trial}".encode())
    return digest.hexdigest()[:12]

  def caveats(self, task: int) -> list[str]:
    """Returns why a task's results cannot be compared with published ones."""
    found = []
    recording = self._recording(task)
    if recording is None:
      found.append(
        "no starts are recorded for this seed, so it was warmed up on this "
        "MuJoCo, where objects settle elsewhere (record them with `vlatrace "
        f"settle --suite={self.name} --env_seed={self.env_seed}`)"
      )
    elif recording.versions != _PUBLISHED_VERSIONS:
      found.append(
        f"its starts were recorded with {recording.versions}, not with "
        f"{_PUBLISHED_VERSIONS}"
      )
    found += [
      f"{path} differs from the released file (see `vlatrace doctor`)"
      for path in self._altered(task)
    ]
    if self.renderer == "warp":
      found.append(_APPROXIMATE_PICTURES)
    return found

  def brief(self, task: int) -> task_lib.TaskSpec:
    """Returns a task as it is usually run."""
    return self._task_spec(task)

  def scenery(self, task: int) -> task_lib.SceneObjects:
    """Returns what a task's scene holds."""
    problem, layout = self._problem(task), self._layout(task)
    things = dict(layout.objects + layout.fixtures)
    owners = {
      name: region.owner if region.owner in things else None
      for name, region in problem.regions.items()
    }
    return task_lib.SceneObjects(things, owners, problem.initial)

  def check(self, task: int, brief: task_lib.TaskSpec) -> None:
    """Refuses goals and changes that a task's scene cannot have."""
    layout = self._layout(task)
    editing.check(brief.changes, layout)
    if brief.changes_look and self.renderer != "gl":
      raise errors.UserError(
        f"{errors.option('renderer')}={self.renderer} cannot change the "
        "camera, the lights or the colours, or add distractors. Use "
        f"{errors.option('renderer')}=gl, or leave those perturbations out."
      )
    if brief.perturbation(task_lib.DISTRACTORS).severity:
      self._distractors(layout)  # Reads their files.
    for goal in brief.goals:
      problem = dataclasses.replace(self._problem(task), goal=goal.predicates)
      model = self._warm_up(layout).editor.model
      goals.Goal(problem, model, goals.touches([problem]))

  def group_by_scene(self, tasks: Sequence[int]) -> list[list[int]]:
    """Splits tasks into groups that can share a batch."""
    groups: dict[mjcf.Layout, list[int]] = {}
    for task in tasks:
      groups.setdefault(self._layout(task), []).append(task)
    return list(groups.values())

  def open(
    self,
    tasks: Sequence[int],
    *,
    physics: str,
    slots: int | None = None,
    edited: Sequence[tuple[int, task_lib.TaskSpec]] = (),
  ) -> environment.Environment:
    """Builds the environment of tasks that share a scene."""
    if len(self.group_by_scene(tasks)) != 1:
      raise errors.UserError(
        f"Tasks {list(tasks)} of {self.name} are not one scene. Open each "
        "group of `group_by_scene` on its own."
      )
    physics = self.choose_physics(physics)
    if slots is None:
      slots = engines.default_slots(physics)
    layout = self._layout(tasks[0])
    distracts = any(
      spec.perturbation(task_lib.DISTRACTORS).severity for _, spec in edited
    )
    return environment.Environment(
      self._assembly(layout),
      {task: self._problem(task) for task in tasks},
      {task: self.brief(task) for task in tasks},
      self.start,
      physics=physics,
      slots=errors.check_count("batch_size", slots),
      absolute=self._absolute,
      edited=edited,
      shows_burners=self._shows_burners,
      renderer=self.renderer,
      distractors=self._distractors(layout) if distracts else None,
      find_setup=self._setup,
    )

  def _setup(self, task: int) -> environment.Setup:
    return environment.Setup()

  def _stem(self, task: int) -> str:
    errors.check_count("task", task, least=0, most=len(self.tasks) - 1)
    return f"{self.name}/{self.tasks[task].name}"

  def _read_problem(self, task: int) -> bddl.Problem:
    problem = bddl.read(self.task_file(task))
    mjcf.check_objects(problem, self.sources)
    return problem

  def _make_task_spec(self, task: int) -> task_lib.TaskSpec:
    problem = self._problem(task)
    return task_lib.TaskSpec(
      self.tasks[task].instruction,
      (task_lib.Goal("goal", problem.goal),),
      problem.of_interest or task_lib.names_in(problem.goal),
    )

  def _layout(self, task: int) -> mjcf.Layout:
    return mjcf.Layout.of(self._problem(task))

  def _assemble(self, layout: mjcf.Layout) -> mjcf.Assembly:
    return mjcf.assemble(layout, self.sources)

  def _find_altered(self, task: int) -> dict[str, str]:
    used = [self.task_file(task), *self._assembly(self._layout(task)).files]
    if self._recording(task) is None:
      used.append(self.init_file(task))
    return self.sources.altered(used)

  def _read_recording(self, task: int) -> starts.Recording | None:
    name = self._stem(task).partition("/")[2]
    folders = [starts.SHIPPED, starts.cache_folder()]
    for folder in [self._starts_dir] if self._starts_dir else folders:
      file = starts.path(folder, self.name, self.env_seed, task)
      if file.exists():
        return starts.read(file, name, self.env_seed)
    if self._starts_dir:
      raise errors.UserError(
        f"{file} does not exist. Record it with `vlatrace settle --suite="
        f"{self.name} --env_seed={self.env_seed} --output_dir={folder}`."
      )
    return None

  def _build_warm_up(self, layout: mjcf.Layout) -> warm_up.WarmUp:
    return warm_up.WarmUp(self._assembly(layout), layout)

  def _build_distractors(self, layout: mjcf.Layout) -> distractors.Distractors:
    return distractors.Distractors(layout, self.sources)

  def _warm_up_here(self, task: int, trial: int) -> engine.Start:
    scene = self._warm_up(self._layout(task))
    rng = np.random.RandomState([self.env_seed, task, trial])
    return scene.run(
      init_states.read(self.init_file(task))[trial],
      *scene.place_fixtures(self._problem(task), rng),
    )
