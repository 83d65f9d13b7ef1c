"""LIBERO-PRO's suites (Zhou et al., 2025), from its finished task files."""

import pathlib
from typing import Any

from vlatrace_jax import env
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import forks
from vlatrace_jax.envs.libero import init_states
from vlatrace_jax.system import files

# Their files keep the base task's name, and say what they ask in `:language`.
_REWORDED = ("lan", "task")


class Suite(forks.ForkSuite):
  """The ten tasks of a base suite, under one of LIBERO-PRO's changes."""

  def __init__(
    self,
    name: str,
    env_seed: int,
    root: files.PathLike | None,
    prompts: str,
    **places: Any,
  ):
    base, self._change = catalog.PRO[name]
    self._own_name = f"{base}_{self._change}"
    inner = f"bddl_files/{self._own_name}"
    folder = forks.find_folder("libero_pro_root", root, "LIBERO-PRO", inner)

    def variant(task: env.Task) -> env.Task:
      file = folder / inner / f"{task.name}.bddl"
      is_reworded = self._change in _REWORDED and prompts == forks.INTENDED
      if not (is_reworded and file.is_file()):
        return task
      problem = bddl.read(file)
      if not problem.language:
        raise problem.error(":language", "the :language entry is missing")
      return env.Task(task.name, problem.language)

    super().__init__(
      name,
      env_seed,
      [variant(task) for task in catalog.tasks(base)],
      folder=folder,
      base=base,
      prompts=prompts,
      **places,
    )

  def category(self, task: int) -> str:
    """See `forks.ForkSuite`."""
    return self._change

  def task_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's BDDL file."""
    return self._file("bddl_files", task, ".bddl")

  def init_file(self, task: int) -> pathlib.Path:
    """Returns the path of a task's initial states, in either of two formats."""
    file = self._file("init_files", task, ".pruned_init")
    repacked = self._file("init_files", task, ".pruned_init.npz")
    return repacked if repacked.exists() and not file.exists() else file

  def _file(self, kind: str, task: int, ending: str) -> pathlib.Path:
    name = self._stem(task).partition("/")[2]
    return self.folder / kind / self._own_name / f"{name}{ending}"

  def _find_missing(self, task: int) -> str:
    if reason := super()._find_missing(task):
      return reason
    file = self.init_file(task)
    return "" if len(init_states.read(file)) else f"{file} holds no states."
