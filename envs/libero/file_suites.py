"""Suites made of other task files than LIBERO's: LIBERO-CF's, and a user's."""

from collections.abc import Mapping, Sequence
import copy
import csv
import dataclasses
import functools
import hashlib
import os
import pathlib
import re
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import sources as sources_lib
from vlatrace_jax.envs.libero import start_sampling
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.system import files
from vlatrace_jax.system import lists
from vlatrace_jax.system import names

_MOST_DRAWN = 2**32 - 1
_CHECKOUT = "Point --libero_cf_root at a checkout of LIBERO-CF."


class TaskFileSuite(suite_lib.Suite):
  """Tasks whose files nobody has pinned, and whose starts may be missing."""

  _absent: tuple[str, ...] = ()

  def __init__(self, *arguments: Any, **others: Any):
    super().__init__(*arguments, **others)
    self._contents = functools.cache(self._digest_contents)
    self._altered_assets = functools.cache(self._find_altered_assets)

  def trials(self, task: int) -> int:
    """Returns how many starts a task has."""
    return _MOST_DRAWN if self._is_drawn(task) else super().trials(task)

  def fingerprint(self, task: int, trial: int) -> str:
    """Returns a digest that changes whenever the scene or the start does."""
    text = super().fingerprint(task, trial) + self._contents(task)
    return hashlib.sha256(text.encode()).hexdigest()[:12]

  def caveats(self, task: int) -> list[str]:
    """Returns why a task's results cannot be compared with published ones."""
    found = super().caveats(task)
    problem = self._problem(task)
    if self._is_drawn(task):
      absent = dict.fromkeys([*self._absent, *problem.unplaced])
      found[0] = (
        "it has no file of initial states, so starts were drawn from the task "
        "file's regions" + "".join(f", without {name}" for name in absent)
      )
    if mjcf.Layout.of(problem).arena.goal_height is not None:
      owners = self.scenery(task).owners
      found += [
        f"as in the original, the goal looks for {name} under the table, so "
        "nothing on the table reaches it"
        for name in task_lib.names_in(self.brief(task).asked)
        if name in owners and owners[name] is None
      ]
    return found

  def check_ready(self, tasks: Sequence[int], cameras: Sequence[str]) -> None:
    """Raises now if a file or a renderer would be found missing later."""
    for task in tasks:
      if self._is_drawn(task):
        self._check_placed(task)
      self.check(task, self.brief(task))
    super().check_ready(tasks, cameras)

  def _check_placed(self, task: int) -> None:
    problem = self._problem(task)
    start_sampling.supports(problem)
    for name in map(problem.owner, task_lib.names_in(self.brief(task).asked)):
      if name in problem.unplaced:
        raise problem.error(
          name, f"{name} has no place under :init, and the goal needs it"
        )

  def _digest_contents(self, task: int) -> str:
    own = [self.task_file(task), self.init_file(task)]
    blobs = [sources_lib.blob_id(file) for file in own if file.exists()]
    return repr((blobs, [goal.predicates for goal in self.brief(task).goals]))

  def _is_drawn(self, task: int) -> bool:
    return not self._recording(task) and not self.init_file(task).exists()

  def altered_files(self, task: int) -> dict[str, str]:
    """Returns the checksums of LIBERO's files that are not as released."""
    return self._altered(task)

  def _find_altered(self, task: int) -> dict[str, str]:
    return self._altered_assets(self._layout(task))

  def _find_altered_assets(self, layout: mjcf.Layout) -> dict[str, str]:
    pinned = {
      f"{project.name}/{path}"
      for project in (sources_lib.LIBERO, sources_lib.ROBOSUITE)
      for path in project.pins
    }
    altered = self.sources.altered(self._assembly(layout).files)
    return {path: blob for path, blob in altered.items() if path in pinned}

  def _warm_up_here(self, task: int, trial: int) -> engine.Start:
    if not self._is_drawn(task):
      return super()._warm_up_here(task, trial)
    problem, warm_up = self._problem(task), self._warm_up(self._layout(task))
    rng = np.random.RandomState([self.env_seed, task, trial])
    fixtures = warm_up.place_fixtures(problem, rng)
    row = start_sampling.draw(
      problem, warm_up.editor, fixtures, rng, self._absent
    )
    return warm_up.run(row, *fixtures)


class Counterfactual(TaskFileSuite):
  """One of LIBERO-CF's suites (Fang et al., 2026), as its evaluator has it."""

  # The evaluator renders segmentation too, which hides a lit burner.
  _shows_burners = False

  def __init__(
    self, name: str, env_seed: int, root: files.PathLike | None, **others: Any
  ):
    self._root, self._labels = root, _labels()[name]
    tasks = [
      env.Task(row["task"], row["task"][len("01-") :].replace("_", " "))
      for row in self._labels
    ]
    super().__init__(
      name, env_seed, tasks, catalog.CF_MAX_STEPS[name], **others
    )
    if name == "libero_cf_spatial_focused":
      self._absent = ("akita_black_bowl_1",)

  @functools.cached_property
  def folder(self) -> pathlib.Path:
    """The checkout's folder that holds `bddl_files` and `conditions`."""
    root = self._root or os.environ.get("LIBERO_CF_ROOT") or None
    if root is None:
      given = sources_lib.find(*self._roots).libero.folder
    else:
      given = files.user_path("--libero_cf_root", root)
    for folder in (given / "libero/libero", given / "libero", given):
      if (folder / "bddl_files" / self.name).is_dir():
        return folder
    raise errors.UserError(
      f"{given} has no bddl_files/{self.name}. {_CHECKOUT}"
    )

  @functools.cached_property
  def sources(self) -> sources_lib.Sources:
    """LIBERO's and robosuite's files, and the checkout's further objects."""
    usual = sources_lib.find(*self._roots)
    return dataclasses.replace(usual, more_objects=self.folder)

  @property
  def present(self) -> list[int]:
    """The tasks whose files the checkout has."""
    tasks = range(len(self.tasks))
    return [task for task in tasks if self._file(task).exists()] or list(tasks)

  def task_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's BDDL file."""
    if not self._file(task).is_file():
      raise errors.UserError(f"{self._file(task)} is missing. {_CHECKOUT}")
    return self._file(task)

  def init_file(self, task: int) -> pathlib.Path:
    """Returns where a task's initial states are, if it has any."""
    return self.folder / f"init_files/{self._stem(task)}.pruned_init"

  def _file(self, task: int) -> pathlib.Path:
    return self.folder / f"bddl_files/{self._stem(task)}.bddl"

  def _make_task_spec(self, task: int) -> task_lib.TaskSpec:
    # The task file's own goal and objects of interest are often stale.
    file = self.folder / f"conditions/{self.name}.json"
    conditions = _conditions(file, f"{self._stem(task)}.bddl")
    labels = {
      task_lib.predicate(text): label
      for label in (task_lib.FAITHFUL, task_lib.BIASED)
      for text in self._labels[task][label].split(";")
    }
    return _with_conditions(self.tasks[task], conditions, labels, file)


class UserSuite(TaskFileSuite):
  """A user's task file, or a folder of them. It is an `env.FileSuite`."""

  def __init__(self, path: pathlib.Path, env_seed: int, **others: Any):
    self._files = sorted(path.glob("*.bddl")) if path.is_dir() else [path]
    if not self._files:
      raise errors.UserError(f"--suite={path} is a folder without .bddl files.")
    tasks = [
      env.Task(
        file.stem, bddl.read(file).language or catalog.instruction(file.stem)
      )
      for file in self._files
    ]
    # The prefix keeps LIBERO's own starts and published rates away from it.
    name = f"own_{path.name if path.is_dir() else path.stem}"
    self.spellings = (name, f"own_{names.slug(path.stem)}")
    super().__init__(
      name, env_seed, tasks, max(catalog.MAX_STEPS.values()), **others
    )

  def with_shortened_name(self) -> "UserSuite":
    """Returns the same suite under the name that release 0.1 gave it."""
    changed = copy.copy(self)
    changed.name = self.spellings[1]
    return changed

  def task_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's BDDL file."""
    self._stem(task)
    return self._files[task]

  def init_file(self, task: int) -> pathlib.Path:
    """Returns where a task's initial states are, if it has any."""
    return self.task_file(task).with_suffix(".pruned_init")

  def _read_recording(self, task: int) -> None:
    """Returns none, since a recording could be of an earlier file."""

  def _make_task_spec(self, task: int) -> task_lib.TaskSpec:
    problem, file = self._problem(task), self.task_file(task)
    listing = file.with_name("conditions.json")
    if not listing.exists():
      for fact in problem.goal:
        problem.check_names(fact)
      return super()._make_task_spec(task)
    conditions = _conditions(listing, file.name)
    labels = dict.fromkeys(conditions, task_lib.BIASED)
    labels |= dict.fromkeys(problem.goal, task_lib.FAITHFUL)
    return _with_conditions(self.tasks[task], conditions, labels, listing)


@functools.cache
def _labels() -> dict[str, list[dict[str, str]]]:
  lines = (catalog.DATA / "libero_cf_labels.csv").read_text().splitlines()
  by_suite: dict[str, list[dict[str, str]]] = {}
  for row in csv.DictReader(lines[1:]):
    by_suite.setdefault(row["suite"], []).append(row)
  return by_suite


def _conditions(file: pathlib.Path, key: str) -> list[task_lib.Predicate]:
  stored = lists.json_of(file)
  try:
    (texts,) = [
      listed
      for name, listed in stored.items()
      if re.search(f"(^|/){re.escape(key)}$", name)
    ]
    if isinstance(texts, list) and texts:
      return list(dict.fromkeys(map(task_lib.predicate, texts)))
  except (AttributeError, ValueError):
    pass
  raise errors.UserError(
    f'{file} must map {key} once to a list such as ["on bowl_1 plate_1"].'
  )


def _with_conditions(
  task: env.Task,
  conditions: Sequence[task_lib.Predicate],
  labels: Mapping[task_lib.Predicate, str],
  file: pathlib.Path,
) -> task_lib.TaskSpec:
  goals = tuple(
    task_lib.Goal(
      " ".join(condition), (condition,), labels.get(condition, task_lib.OTHER)
    )
    for condition in conditions
  )
  spec = task_lib.TaskSpec(task.instruction, goals, (), first_goal_ends=True)
  if not spec.asked:
    asked = [
      " ".join(predicate)
      for predicate, label in labels.items()
      if label == task_lib.FAITHFUL
    ]
    raise errors.UserError(
      f"{file} lacks what {task.name} asks for. Add {' or '.join(asked)}."
    )
  return dataclasses.replace(spec, targets=task_lib.names_in(spec.asked))
