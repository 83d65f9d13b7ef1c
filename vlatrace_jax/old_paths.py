"""Keeps the import paths of earlier releases working.

Each path imports as an empty module that looks its names up in the module that
took its place. Nothing in this package uses them.
"""

from collections.abc import Sequence
import importlib
from importlib import machinery
import sys
import types
from typing import Any

_PREFIX = "vlatrace_jax."
# None stands for a package that only held other modules.
_MOVED = {
  "behaviour": None,
  "behaviour.briefs": "task",
  "behaviour.patches": "patches",
  "behaviour.recording": "runtime.recording",
  "envs.remote": "serving.adapters",
  "experiments.training.course": "experiments.training.trainer",
  "extending": None,
  "extending.problems": "plugins.problems",
  "report.folders": "probes.reporting",
  "representations": None,
  "representations.study": "probes.representations.analysis",
  "screening": None,
  "screening.screen": "probes.screening.screen",
}
_RENAMED = {
  "behaviour.briefs": {"Brief": "TaskSpec", "Scenery": "SceneObjects"},
}


class _Importer:
  """A finder and loader, as `sys.meta_path` takes them."""

  def find_spec(
    self,
    name: str,
    path: Sequence[str] | None = None,
    target: types.ModuleType | None = None,
  ) -> machinery.ModuleSpec | None:
    old_path = name.removeprefix(_PREFIX)
    if not name.startswith(_PREFIX) or old_path not in _MOVED:
      return None
    loader: Any = self
    return machinery.ModuleSpec(name, loader, is_package=not _MOVED[old_path])

  def create_module(self, spec: machinery.ModuleSpec) -> None:
    """Leaves it to Python to make the empty module."""

  def exec_module(self, module: types.ModuleType) -> None:
    old_path = module.__name__.removeprefix(_PREFIX)
    new_path = _MOVED[old_path]
    if new_path is None:
      return
    successor = importlib.import_module(_PREFIX + new_path)
    renamed = _RENAMED.get(old_path, {})
    public = [name for name in vars(successor) if not name.startswith("_")]
    vars(module).update(
      __doc__=f"Now {successor.__name__}.",
      __all__=[*public, *renamed],
      __dir__=lambda: [*public, *renamed],
      __getattr__=lambda name: getattr(successor, renamed.get(name) or name),
    )


def install() -> None:
  """Lets the old paths be imported."""
  # First, so that a leftover `__pycache__` folder is not taken for a package.
  sys.meta_path.insert(0, _Importer())
