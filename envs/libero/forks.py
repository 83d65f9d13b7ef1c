"""What LIBERO-PRO's and LIBERO-Plus's suites share.

Both are forks of LIBERO, and are read from the user's own copy.
"""

import abc
import collections
from collections.abc import Sequence
import dataclasses
import functools
import logging
import os
import pathlib
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import file_suites
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import sources as sources_lib
from vlatrace_jax.system import files

INTENDED, PUBLISHED = PROMPTS = ("intended", "published")

_NAMED_IN_A_WARNING = 3

_log = logging.getLogger(__name__)


def find_folder(
  option: str, root: files.PathLike | None, title: str, landmark: str
) -> pathlib.Path:
  """Returns the folder of a fork that holds `bddl_files`.

  Args:
    option: The name of the option, and in capitals of the variable, for it.
    root: The option's value.
    title: The fork's name.
    landmark: A path that the folder must have.
  """
  fix = f"Point {errors.option(option)} at your copy of {title}."
  root = root or os.environ.get(option.upper()) or None
  if root is None:
    raise errors.UserError(f"{title}'s files are not bundled. {fix}")
  given = files.user_path(errors.option(option), root)
  for folder in (given / "libero/libero", given / "libero", given):
    if (folder / landmark).exists():
      return folder
  raise errors.UserError(f"{given} has no {landmark}. {fix}")


class ForkSuite(file_suites.TaskFileSuite, abc.ABC):
  """Variants of the tasks of one of LIBERO's suites.

  Attributes:
    folder: The fork's folder that holds `bddl_files`.
    base: The name of that suite of LIBERO's.
    prompts: One of `PROMPTS`.
  """

  def __init__(
    self,
    name: str,
    env_seed: int,
    tasks: Sequence[env.Task],
    *,
    folder: pathlib.Path,
    base: str,
    prompts: str,
    **places: Any,
  ):
    if prompts not in PROMPTS:
      raise errors.unknown("kind of prompts", prompts, PROMPTS)
    self.folder, self.base, self.prompts = folder, base, prompts
    super().__init__(name, env_seed, tasks, catalog.MAX_STEPS[base], **places)
    self._why_missing = functools.cache(self._find_missing)
    self._missing_asset = functools.cache(self._find_missing_asset)

  def settings(self) -> dict[str, Any]:
    """See `env.VariantSuite`."""
    return {"prompts": self.prompts}

  @functools.cached_property
  def sources(self) -> sources_lib.Sources:
    """LIBERO's and robosuite's files, and the fork's further assets."""
    usual = sources_lib.find(*self._roots)
    return dataclasses.replace(usual, more_objects=self.folder)

  @property
  def chosen(self) -> Sequence[int]:
    """The tasks that are wanted, whether or not their files are there."""
    return range(len(self.tasks))

  def missing_tasks(self) -> dict[int, str]:
    """Returns why each of the chosen tasks that cannot be run cannot."""
    reasons = {task: self._why_missing(task) for task in self.chosen}
    return {task: reason for task, reason in reasons.items() if reason}

  @property
  def present(self) -> list[int]:
    """The chosen tasks that can be run. Any others are warned of, once."""
    missing = self.missing_tasks()
    if len(missing) == len(self.chosen):
      self._refuse_missing(self.chosen[0])
    if missing:
      counts = collections.Counter(map(self.category, missing))
      named = list(missing.items())[:_NAMED_IN_A_WARNING]
      _warn_once(
        f"{len(missing)} of {len(self.chosen)} tasks of {self.name} cannot be "
        f"run ({', '.join(f'{kind}: {n}' for kind, n in counts.items())}). "
        "A run's missing_tasks.csv names them all. "
        + " ".join(f"Task {task}: {reason}" for task, reason in named)
      )
    return [task for task in self.chosen if task not in missing]

  @abc.abstractmethod
  def category(self, task: int) -> str:
    """Returns the column of the published table that a task counts in."""

  def trials(self, task: int) -> int:
    """Returns how many starts a task has."""
    self._refuse_missing(task)
    return super().trials(task)

  def check_ready(self, tasks: Sequence[int], cameras: Sequence[str]) -> None:
    """Raises now if a file or a renderer would be found missing later."""
    for task in tasks:
      self._refuse_missing(task)
    super().check_ready(tasks, cameras)

  def _is_drawn(self, task: int) -> bool:
    return False

  def _refuse_missing(self, task: int) -> None:
    if reason := self._why_missing(task):
      raise errors.UserError(f"{self.name} task {task} cannot be run. {reason}")

  def _find_missing(self, task: int) -> str:
    """Returns what a task lacks, in a sentence, or else nothing."""
    _ = self.sources  # Without LIBERO itself, that is the error to see.
    for file in (self.task_file(task), self.init_file(task)):
      if not file.is_file():
        return f"{file} is missing."
    try:
      return self._missing_asset(self._layout(task))
    except sources_lib.MissingAssetError as error:
      return f"{error.asset} is missing from {self.folder / 'assets'}."

  def _find_missing_asset(self, layout: mjcf.Layout) -> str:
    used = self._assembly(layout).files
    absent = [file for file in used if not file.is_file()]
    return f"{absent[0]} is missing." if absent else ""


@functools.cache
def _warn_once(text: str) -> None:
  """A command opens its suites several times."""
  _log.warning("%s", text)
