"""One of LIBERO-Plus's four suites, in which each variant is a task."""

from collections.abc import Sequence
import dataclasses
import functools
import hashlib
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import arenas
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import environment
from vlatrace_jax.envs.libero import forks
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.libero import sources as sources_lib
from vlatrace_jax.envs.libero import starts
from vlatrace_jax.envs.libero.plus import assets
from vlatrace_jax.envs.libero.plus import noise
from vlatrace_jax.envs.libero.plus import variants
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.system import files

_NEVER_COMPARED = (
  "its room or objects are from LIBERO-Plus's archive of assets, with which "
  "our scenes have never been compared with the original's"
)


@dataclasses.dataclass(frozen=True)
class Selection:
  """Which variants are run, unless tasks are named.

  Attributes:
    categories: Values of `variants.CATEGORIES`. None stands for all.
    sample: How many of each category. None stands for all.
    seed: Decides which. A larger sample only adds to a smaller one.
  """

  categories: Sequence[str] | None = None
  sample: int | None = None
  seed: int = 0

  def __post_init__(self) -> None:
    known = list(variants.CATEGORIES.values())
    if self.categories is not None:
      if isinstance(self.categories, str) or not self.categories:
        raise errors.UserError(
          f"{errors.option('plus_categories')} must list some of "
          f"{', '.join(known)}."
        )
      for category in self.categories:
        if category not in known:
          raise errors.unknown("category", category, known)
    if self.sample is not None:
      errors.check_count("plus_sample", self.sample)
    errors.check_count("plus_seed", self.seed, least=0, most=2**32 - 1)

  def choose(self, listed: Sequence[variants.Variant]) -> list[int]:
    """Returns the places of the chosen ones."""

    def rank(task: int) -> bytes:
      return hashlib.sha256(
        f"{self.seed} {listed[task].name}".encode()
      ).digest()

    chosen: set[int] = set()
    for category in self.categories or variants.CATEGORIES.values():
      own = [n for n, one in enumerate(listed) if one.category == category]
      chosen.update(sorted(own, key=rank)[: self.sample])
    return sorted(chosen)


class Suite(forks.ForkSuite):
  """The variants of one of LIBERO's suites. Each is run once.

  Attributes:
    variants: One for each task.
  """

  def __init__(
    self,
    name: str,
    env_seed: int,
    root: files.PathLike | None,
    prompts: str,
    selection: Selection,
    **places: Any,
  ):
    self.base = base = catalog.PLUS[name]
    self.folder = folder = forks.find_folder(
      "libero_plus_root", root, "LIBERO-Plus", variants.LISTING
    )
    self.variants = variants.read(folder, base)
    self._chosen = selection.choose(self.variants)
    if not self._chosen:
      raise errors.UserError(
        f"{folder / variants.LISTING} lists no such variant of {base}. Change "
        f"{errors.option('plus_categories')}."
      )
    # Thousands of variants share the base tasks' files and recordings.
    self._read_file = functools.cache(bddl.read)
    self._base_recording = functools.cache(self._read_base_recording)
    tasks = [
      env.Task(variant.name, self._prompt(variant, prompts))
      for variant in self.variants
    ]
    super().__init__(
      name, env_seed, tasks, folder=folder, base=base, prompts=prompts, **places
    )

  @functools.cached_property
  def sources(self) -> sources_lib.Sources:
    """LIBERO's and robosuite's files, and the archive's further objects."""
    return dataclasses.replace(
      sources_lib.find(*self._roots),
      more_objects=self.folder,
      object_files=assets.objects(self.folder),
    )

  @property
  def chosen(self) -> Sequence[int]:
    """See `forks.ForkSuite`."""
    return self._chosen

  def category(self, task: int) -> str:
    """See `forks.ForkSuite`."""
    return self._variant(task).category

  def task_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's BDDL file, which others may share."""
    return self._task_file(self._variant(task).file_name)

  def original_task_file(self, task: int) -> pathlib.Path:
    """Returns the path from which LIBERO-Plus's own code reads a variant."""
    return self._task_file(self._variant(task).name)

  def init_file(self, task: int) -> pathlib.Path:
    """Returns the path of the initial states, of which the first is used."""
    variant, folder = self._variant(task), self.folder / "init_files"
    if variant.category == "layout":
      return folder / f"libero_newobj/{self.base}/{variant.name}.pruned_init"
    return folder / f"{self.base}/{self._base_name(variant)}.pruned_init"

  def initial_states(self, task: int) -> np.ndarray:
    """Returns the one row that the benchmark runs."""
    return super().initial_states(task)[:1]

  def trials(self, task: int) -> int:
    """Returns 1, as the benchmark's protocol has it."""
    self._refuse_missing(task)
    return 1

  def reuses_starts(self, task: int) -> bool:
    """Returns whether a variant starts as its base task was recorded to."""
    return not self._variant(task).robot and bool(self._base_start(task))

  def choose_physics(self, physics: str) -> str:
    """Returns the one engine whose controller takes another rest posture."""
    if physics not in ("auto", "mujoco"):
      raise errors.UserError(
        f"{self.name} runs on {errors.option('physics')}=mujoco only."
      )
    return "mujoco"

  def with_renderer(self, name: str) -> "Suite":
    """Refuses all but `gl`, which alone can move the camera."""
    if name != "gl":
      raise errors.UserError(
        f"{self.name} is drawn by {errors.option('renderer')}=gl only."
      )
    return self

  def fingerprint(self, task: int, trial: int) -> str:
    """Returns a digest that changes whenever the scene or the start does."""
    text = super().fingerprint(task, trial) + self._variant(task).name
    return hashlib.sha256(text.encode()).hexdigest()[:12]

  def caveats(self, task: int) -> list[str]:
    """Returns why a task's results cannot be compared with published ones."""
    problem, added = self._problem(task), self.sources.object_files
    is_new = problem.room or added.keys() & problem.objects.values()
    return super().caveats(task) + [_NEVER_COMPARED] * bool(is_new)

  def _variant(self, task: int) -> variants.Variant:
    last = len(self.variants) - 1
    return self.variants[errors.check_count("task", task, least=0, most=last)]

  def _base_name(self, variant: variants.Variant) -> str:
    return catalog.tasks(self.base)[variant.base_task].name

  def _task_file(self, name: str) -> pathlib.Path:
    return self.folder / f"bddl_files/{self.base}/{name}.bddl"

  def _prompt(self, variant: variants.Variant, prompts: str) -> str:
    file = self._task_file(variant.file_name)
    if variant.category == "language" and file.is_file():
      return self._read_file(file).language
    if prompts == forks.PUBLISHED:  # It ends in words such as `view 0 0 100`.
      return catalog.instruction(variant.name)
    return catalog.instruction(self._base_name(variant))

  def _read_problem(self, task: int) -> bddl.Problem:
    problem = self._read_file(self.task_file(task))
    if problem.arena not in arenas.BY_PROBLEM:
      room = assets.rooms(self.folder).get(problem.arena)
      if room is None or not pathlib.Path(room.file).is_file():
        asset = pathlib.Path(room.file).name if room else problem.arena
        message = f"The room {asset} is missing from {self.folder}."
        raise sources_lib.MissingAssetError(message, asset)
      problem = dataclasses.replace(problem, room=room)
    mjcf.check_objects(problem, self.sources)
    return problem

  def _setup(self, task: int) -> environment.Setup:
    variant = self._variant(task)
    pose = variant.camera_pose(self._layout(task).arena)

    def corrupt(image: np.ndarray, step: int) -> np.ndarray:
      rng = np.random.RandomState([self.env_seed, task, step])
      return noise.apply(image, variant.noise, rng)

    return environment.Setup(
      look=messages.Look(camera_poses={scene.CAMERAS["main"]: pose}),
      posture=variant.posture if variant.robot else None,
      corrupt=corrupt if variant.noise else None,
    )

  def _read_recording(self, task: int) -> starts.Recording | None:
    if self.reuses_starts(task):
      return self._base_start(task)
    return super()._read_recording(task)

  def _base_start(self, task: int) -> starts.Recording | None:
    """Returns the base task's first start, if a variant has the same scene."""
    variant = self._variant(task)
    if variant.category == "layout":
      return None
    recording = self._base_recording(variant.base_task)
    if recording is None:
      return None
    own = self._read_file(self.task_file(task))
    base = self._read_file(self._task_file(self._base_name(variant)))
    fields = ("fixtures", "objects", "regions", "initial")
    is_alike = all(getattr(own, one) == getattr(base, one) for one in fields)
    return recording if is_alike else None

  def _read_base_recording(self, task: int) -> starts.Recording | None:
    name = catalog.tasks(self.base)[task].name
    stem = f"{self.base}/{name}"
    for path in (f"bddl_files/{stem}.bddl", f"init_files/{stem}.pruned_init"):
      file, (released, _) = self.folder / path, sources_lib.LIBERO.pins[path]
      if not file.is_file() or sources_lib.blob_id(file) != released:
        return None
    folders = (self._starts_dir, starts.SHIPPED, starts.cache_folder())
    for folder in filter(None, folders):
      file = starts.path(folder, self.base, self.env_seed, task)
      if file.exists():
        recording = starts.read(file, name, self.env_seed)
        return dataclasses.replace(recording, starts=recording.starts[:1])
    return None

  def _warm_up_here(self, task: int, trial: int) -> engine.Start:
    base = self._base_start(task)
    warm_up = self._warm_up(self._layout(task))
    if base is None:
      rng = np.random.RandomState([self.env_seed, task, trial])
      fixtures = warm_up.place_fixtures(self._problem(task), rng)
    else:
      fixtures = (base.starts[0].fixture_pos, base.starts[0].fixture_quat)
    row = self.initial_states(task)[trial]
    start = warm_up.run(row, *fixtures, posture=self._variant(task).posture)
    if base is None:
      return start
    # Only the arm differs from the base task, so the rest is as recorded.
    is_robot = np.arange(len(start.qpos)) < controller.FINGERS.stop
    recorded = base.starts[0]
    return dataclasses.replace(
      start,
      qpos=np.where(is_robot, start.qpos, recorded.qpos),
      qvel=np.where(is_robot[: len(start.qvel)], start.qvel, recorded.qvel),
      seen_qpos=np.where(is_robot, start.seen_qpos, recorded.seen_qpos),
    )
